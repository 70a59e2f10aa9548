"""Balance a cart-pole with proximal policy optimization: one trunk, two heads and a custom loss."""

import numpy as np

import cynn

ENVIRONMENT_COUNT, ROLLOUT_STEPS, ITERATIONS = 64, 64, 60
DISCOUNT, GAE_LAMBDA, CLIP_RANGE = 0.98, 0.9, 0.2
EPISODE_STEPS = 500

rng = np.random.default_rng(0)


class CartPoles:
    """Carts on a track. A state is position, velocity, the pole's angle and angular velocity."""

    GRAVITY, TOTAL_MASS, POLE_MASS, HALF_LENGTH, FORCE, TIME_STEP = 9.8, 1.1, 0.1, 0.5, 10, 0.02
    MAX_POSITION, MAX_ANGLE = 2.4, np.radians(12)

    def __init__(self, count):
        self.states = self.sample_initial_states(count)

    @staticmethod
    def sample_initial_states(count):
        return rng.uniform(-0.05, 0.05, (count, 4))

    def step(self, actions):
        """Push each cart left (0) or right (1). Reset those that fail, and return their mask."""
        _, velocity, angle, angular_velocity = self.states.T
        sin, cos, moment = np.sin(angle), np.cos(angle), self.POLE_MASS * self.HALF_LENGTH
        force = self.FORCE * (2 * actions - 1) + moment * angular_velocity**2 * sin
        angular_acceleration = (self.GRAVITY * self.TOTAL_MASS * sin - force * cos) / (
            4 / 3 * self.HALF_LENGTH * self.TOTAL_MASS - moment * cos**2
        )
        acceleration = (force - moment * angular_acceleration * cos) / self.TOTAL_MASS
        rates = np.stack([velocity, acceleration, angular_velocity, angular_acceleration], 1)
        self.states = self.states + self.TIME_STEP * rates
        failed = (abs(self.states[:, [0, 2]]) > [self.MAX_POSITION, self.MAX_ANGLE]).any(1)
        self.states[failed] = self.sample_initial_states(failed.sum())
        return failed


class ClippedObjective(cynn.Loss):
    """PPO's loss on action probabilities.

    A target has two rows, each with an entry for every action: the advantage, which is 0 for the
    actions that were not taken, and the probability under the policy that collected it.
    """

    def _forward(self, prediction, y):
        advantage, ratio = y[:, 0], prediction / y[:, 1]
        clipped_ratio = ratio.clip(1 - CLIP_RANGE, 1 + CLIP_RANGE)
        return -np.minimum(ratio * advantage, clipped_ratio * advantage).sum(1)

    def _backward(self, prediction, y):
        advantage, ratio = y[:, 0], prediction / y[:, 1]
        is_clipped = np.sign(advantage) * (ratio - 1) > CLIP_RANGE
        return np.where(is_clipped, 0, -advantage / y[:, 1])


def build_agent():
    state = cynn.Input(4, name="state")
    trunk = cynn.Sequential(
        cynn.Standardize(0, [1, 1, 0.1, 1]),
        cynn.Linear(4, 64, init="glorot_uniform"),
        cynn.Tanh(),
        cynn.Linear(64, 64, init="glorot_uniform"),
        cynn.Tanh(),
    )
    features = trunk(state)
    policy = cynn.Softmax()(cynn.Linear(64, 2, init="zeros")(features))
    return cynn.Model(state, {"policy": policy, "value": cynn.Linear(64, 1)(features)[:, 0]})


def collect_rollout(agent, environments):
    """Act for ROLLOUT_STEPS, and return the states that were visited with each head's targets."""
    steps = []
    for _ in range(ROLLOUT_STEPS):
        states = environments.states
        outputs = agent.predict(states)
        actions = (rng.random(len(states)) < outputs["policy"][:, 1]).astype(int)
        steps.append(
            (states, outputs["policy"], outputs["value"], actions, environments.step(actions))
        )
    states, policies, values, actions, failed = map(np.array, zip(*steps, strict=True))

    # Generalized advantage estimation. A reward of 1 - DISCOUNT per step keeps values below 1.
    advantages = np.zeros_like(values)
    advantage, next_value = 0, agent.predict(environments.states)["value"]
    for t in reversed(range(ROLLOUT_STEPS)):
        discount = DISCOUNT * ~failed[t]
        error = (1 - DISCOUNT) + discount * next_value - values[t]
        advantages[t] = advantage = error + discount * GAE_LAMBDA * advantage
        next_value = values[t]

    normalized = (advantages - advantages.mean()) / advantages.std()
    policy_targets = np.stack([np.eye(2)[actions] * normalized[..., None], policies.clip(1e-8)], 2)
    targets = {"policy": policy_targets.reshape(-1, 2, 2), "value": (values + advantages).ravel()}
    return states.reshape(-1, 4), targets


def measure_success_rate(agent, episode_count=100):
    """The fraction of episodes in which the likeliest actions keep the pole up throughout."""
    environments, failed = CartPoles(episode_count), False
    for _ in range(EPISODE_STEPS):
        failed |= environments.step(agent.predict(environments.states)["policy"].argmax(1))
    return 1 - np.mean(failed)


cynn.manual_seed(0)
agent, environments = build_agent(), CartPoles(ENVIRONMENT_COUNT)
losses = {"policy": ClippedObjective(), "value": cynn.MeanSquaredError()}
trainer = cynn.Trainer(agent, losses, cynn.Adam(1e-3), loss_weights={"value": 5})

print(f"balanced for {EPISODE_STEPS} steps before training: {measure_success_rate(agent):.0%}")
for _ in range(ITERATIONS):
    trainer.fit(*collect_rollout(agent, environments), epochs=4, batch_size=256, verbose=False)
print(f"balanced for {EPISODE_STEPS} steps after training: {measure_success_rate(agent):.0%}")
