"""Modules with their own `forward`: outputs, training, and what is refused."""

import copy
import math
import pickle

import numpy as np
import pytest
from reference import assert_close

import cynn

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
from_torch = cynn.torch.from_torch


class Custom(nn.Module):
    """``forward`` is ``function(self, *inputs)``. Each member is a module, parameter or buffer."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            if type(member) is torch.Tensor:
                self.register_buffer(name, member)
            else:
                setattr(self, name, member)

    def forward(self, *inputs, **named_inputs):
        return self.function(self, *inputs, **named_inputs)


def create_parameter(*shape):
    return nn.Parameter(torch.randn(shape))


def map_tensors(function, value):
    if isinstance(value, dict):
        return {key: function(entry) for key, entry in value.items()}
    return [*map(function, value)] if isinstance(value, tuple | list) else function(value)


def list_tensors(value):
    value = map_tensors(lambda tensor: tensor, value)
    return (
        [*value.values()] if isinstance(value, dict) else value if type(value) is list else [value]
    )


def call_module(module, x):
    return module(**x) if isinstance(x, dict) else module(*map(torch.clone, list_tensors(x)))


def assert_same_outputs(network, module, x):
    expected = list_tensors(call_module(module.eval(), x))
    for actual, y in zip(list_tensors(network.predict(x)), expected, strict=True):
        assert_close(actual, y.detach().numpy(), 1e-9, 1)


def check_conversion(module, x):
    """Convert on two rows, and compare predictions and training steps on all of them."""
    module.double()
    x = map_tensors(lambda tensor: tensor.double() if tensor.is_floating_point() else tensor, x)
    network = from_torch(module, map_tensors(lambda tensor: tensor[:2], x))
    assert_same_outputs(pickle.loads(pickle.dumps(network)), module, x)
    y = map_tensors(torch.randn_like, call_module(module, x))
    trainer = cynn.Trainer(network, cynn.MeanSquaredError(), cynn.SGD(0.02))
    optimizer = torch.optim.SGD(module.parameters(), 0.02)
    for _ in range(4):
        optimizer.zero_grad()
        outputs = list_tensors(call_module(module.train(), x))
        loss = sum(map(F.mse_loss, outputs, list_tensors(y), strict=True))
        loss.backward()
        optimizer.step()
        assert trainer.step(x, y) == pytest.approx(loss.item(), 1e-8)
    return network


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def add_in_place(x):
    y = x * 2
    alias = y
    y += x
    F.relu(y, inplace=True)
    return alias


CONSTANT, MASK = torch.linspace(1, 2, 12).view(2, 6, 1).double(), torch.ones(6, 4).triu(1).bool()
FUNCTIONS = {  # of (batch, 2, 6, 4)
    "activations": lambda x: F.gelu(F.elu(F.leaky_relu(x, 0.3), 0.5)) + F.silu(x) * F.mish(x),
    "clipping": lambda x: F.relu6(4 * x) + F.hardtanh(x) + x.clamp(min=0.1) + F.hardswish(x),
    "other activations": lambda x: F.selu(x) + F.softplus(x, 2) + torch.cat([F.glu(x, 1)] * 2, 1),
    "unary": lambda x: (x.abs() + 1).log().sqrt().exp() - torch.sin(-x) * (x.square() + 1).rsqrt(),
    "arithmetic": lambda x: (1 - x) / 3 + 2**x + 1 / (x**2 + 1) + torch.add(x, x.cos(), alpha=2),
    "constants": lambda x: (CONSTANT - x) / CONSTANT + CONSTANT / (x * x + 1) + CONSTANT[0] * x,
    "maximum": lambda x: torch.maximum(x, x[:, :1] + 0.1) + torch.min(x, CONSTANT),
    "in place": add_in_place,
    "softmax": lambda x: x.softmax(1) + F.log_softmax(x, dim=2) + torch.softmax(x, -1),
    "masked_fill": lambda x: x.masked_fill(MASK, -math.inf).softmax(-1),
    "cat": lambda x: torch.cat([torch.cat([x, x[:, :1]], 1)] * 2, dim=-1),
    "stack": lambda x: torch.stack([x, -x], 2).sum(1) + torch.stack([x, x.sin()]).mean(0),
    "view": lambda x: x.reshape(x.size(0), -1) + x.flatten(1) + x.contiguous().view(-1, 48),
    "reshape": lambda x: x.reshape(*x.shape[:2], 3, -1).flatten(1, 2).unflatten(-1, (2, 4)),
    "permute": lambda x: x.permute(2, 0, 3, 1).transpose(0, 1).movedim(1, -1).mT,
    "batch second": lambda x: x.transpose(0, 1).reshape(2, x.size(0), 24)[1],
    "squeeze": lambda x: x.unsqueeze(1).unsqueeze(-1)[:, :, :1].squeeze(2).squeeze(),
    "index": lambda x: x[:, -1, 1::2, None][..., [3, 0, 0]] + x[:, 0, [1, 2, 1], 2][:, None, None],
    "chunk": lambda x: math.prod(x.chunk(2, 1)) + x.split([4, 2], 2)[1].sum(2, keepdim=True),
    "split": lambda x: torch.split(x, 4, dim=2)[1] + x.narrow(2, 1, 2) + x.flip(2)[:, :, :2],
    "loop": lambda x: sum(x[:, :, t] * t for t in range(x.size(2))) - sum(x.unbind(2)),
    "reductions": lambda x: x.mean((2, 3)) + x.sum(dim=[-1, -2]) * x.mean(3).mean(axis=-1),
    "sizes": lambda x: x / math.sqrt(x.size(-1)) if x.dim() == 4 and x.shape[1] == 2 else x,
    "expand": lambda x: x[:, :1].expand_as(x) + x[..., :2].repeat(1, 1, 1, 2),
    "matmul": lambda x: (x @ x.transpose(-1, -2)).softmax(-1) @ x @ CONSTANT[0, :4],
    "max pool": lambda x: F.max_pool2d(x, 2) + F.adaptive_max_pool2d(x, (3, 2)),
    "average pool": lambda x: F.avg_pool2d(x, 3, 1, 1) * F.adaptive_avg_pool2d(x, 1),
    "pool of rows": lambda x: F.max_pool1d(x.flatten(1), 3) + F.avg_pool1d(x[:, 0], 4)[:, 0],
    "constant pad": lambda x: F.pad(F.pad(x, (1, 2, 0, 1), value=0.5), (-1, 0, 2, -2, 1, 0)),
    "other pads": lambda x: sum(
        F.pad(x, (1, 2, 3, 1), mode) for mode in ("reflect", "replicate", "circular")
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("is_channels_last", [False, True])
def test_functions_and_methods(name, is_channels_last):
    first = nn.Conv2d(2, 2, 1) if is_channels_last else nn.Linear(4, 4)
    module = Custom(lambda m, x: FUNCTIONS[name](m.first(x)), first=first)
    check_conversion(module, torch.randn(5, 2, 6, 4))


LAYERS = {  # with the number of spatial axes
    "transposed 1d": (lambda: nn.ConvTranspose1d(4, 6, 3, 2, 1, 1, groups=2), 1),
    "transposed 2d": (lambda: nn.ConvTranspose2d(4, 2, (2, 3), (1, 2), dilation=2, bias=False), 2),
    "nearest": (lambda: nn.Upsample(scale_factor=(2, 3)), 2),
    "linear": (lambda: nn.Upsample(scale_factor=3, mode="linear"), 1),
    "bilinear": (lambda: nn.Upsample((10, 15), mode="bilinear", align_corners=True), 2),
    "shuffle": (lambda: nn.PixelShuffle(2), 2),
    "prelu": (lambda: nn.PReLU(), 1),
    "prelu per channel": (lambda: nn.PReLU(4), 2),
    "group norm": (lambda: nn.GroupNorm(2, 4), 2),
    "fixed group norm": (lambda: nn.GroupNorm(2, 4, affine=False), 1),
    "instance norm": (lambda: nn.InstanceNorm2d(4, affine=True), 2),
}


@pytest.mark.parametrize("name", LAYERS)
def test_spatial_layers(name):
    build, rank = LAYERS[name]
    module = nn.Sequential(getattr(nn, f"Conv{rank}d")(3, 4, 1), build())
    network = check_conversion(module, torch.randn(4, 3, *[5] * rank))
    assert sum(isinstance(layer, cynn.ChannelsLast | cynn.ChannelsFirst) for layer in network) == 2


def run_residual_network(m, x):
    x = F.relu(m.norm(m.stem((x - m.mean) / 2)))
    body = m.body(x)
    x = torch.cat([x + body * torch.sigmoid(m.gate(body.mean((2, 3), keepdim=True))), x], 1)
    return m.head(torch.flatten(F.adaptive_avg_pool2d(m.mix(F.max_pool2d(x, 2)), 1), 1))


def build_residual_network():
    return Custom(
        run_residual_network, mean=torch.rand(1, 3, 1, 1), stem=nn.Conv2d(3, 4, 3),
        norm=nn.BatchNorm2d(4), body=nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"),
        gate=nn.Conv2d(4, 4, 1), mix=nn.Conv2d(8, 5, 1), head=nn.Linear(5, 2),
    )  # fmt: skip


def test_residual_network_transposes_only_its_input():
    from cynn.graph.tracer import trace_network

    module = build_residual_network()
    network = check_conversion(module, torch.randn(5, 3, 8, 8))
    operations = [node.operation for node in trace_network(network, [(3, 8, 8)]).nodes]
    transposes = [op for op in operations if op._is_permutation and type(op).__name__ != "View"]
    assert [type(operation) for operation in transposes] == [cynn.ChannelsLast]


def test_sizes_that_forward_does_not_read_stay_open():
    module = build_residual_network().double()
    for example in torch.randn(1, 3, 8, 8), None:
        assert_same_outputs(from_torch(module, example), module, torch.randn(3, 3, 11, 7).double())


def test_sizes_that_forward_reads_are_checked():
    module = Custom(lambda m, x: m.linear(x).sum(1) / x.size(1), linear=nn.Linear(3, 2))
    network = from_torch(module, np.ones((1, 4, 3)))
    assert isinstance(network, cynn.Sequential)
    with pytest.raises(ValueError, match=r"\(4, 3\)"):
        network.predict(np.ones((2, 5, 3)))
    with pytest.raises(ValueError, match="example_input"):
        from_torch(module)


def test_chain_with_its_own_forward_is_a_sequential(tmp_path):
    module = Custom(
        lambda m, x: m.b(F.dropout(F.relu(m.a(x.view(x.size(0), -1) / 2)), 0.3, m.training)),
        a=nn.Linear(6, 4), b=nn.Linear(4, 2),
    ).double()  # fmt: skip
    x = torch.randn(4, 2, 3).double()
    for network in from_torch(module.eval()), from_torch(module.train(), x):
        names = [type(layer).__name__ for layer in network]
        assert names == ["Flatten", "Arithmetic", "Linear", "ReLU", "Dropout", "Linear"]
        assert network[4].p == 0.3
        cynn.save(network, tmp_path / "network")
        assert_same_outputs(cynn.load(tmp_path / "network"), copy.deepcopy(module), x)


def test_channel_dropout_drops_entire_channels():
    x = torch.ones(50, 4, 3, 3)
    network = from_torch(nn.Dropout2d(0.5), x)
    assert set(network.forward(x).mean((2, 3)).flat) == {0, 2}


@pytest.mark.parametrize("is_keyword", [False, True])
def test_shared_modules_with_several_inputs_and_outputs(is_keyword):
    def forward(m, a, b):
        difference, total = m.tower(a) - m.tower(b), m.tower(a + b)
        return {"difference": difference, "total": total} if is_keyword else (difference, total)

    tower = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh())
    a, b = torch.randn(2, 6, 3)
    x = {"b": b, "a": a} if is_keyword else (a, b)
    assert len(check_conversion(Custom(forward, tower=tower), x).parameters()) == 4


def test_repeated_module_in_a_sequential_is_shared():
    linear = nn.Linear(3, 3)
    check_conversion(nn.Sequential(linear, nn.Tanh(), linear), torch.randn(5, 3))


PARAMETER_USES = {  # of (batch, 3, 4)
    "scale and shift": (lambda m, x: m.p * x + m.p, (4,)),
    "scalar": (lambda m, x: x / m.p.exp(), ()),
    "positions": (lambda m, x: x + m.p[:, : x.size(1)], (1, 5, 4)),
    "token": (lambda m, x: torch.cat([m.p.expand(x.size(0), -1, -1), x], 1), (1, 1, 4)),
    "output": (lambda m, x: (x * 2, (2 * m.p).expand_as(x)), (4,)),
    "matrix": (lambda m, x: x @ m.p, (4, 2)),
    "transposed matrix": (lambda m, x: x @ m.p.T, (2, 4)),
    "left matrix": (lambda m, x: torch.matmul(m.p, x), (2, 3)),
    "functional weight": (lambda m, x: F.conv1d(x, m.p, padding=1), (2, 3, 2)),
}


@pytest.mark.parametrize("name", PARAMETER_USES)
def test_bare_parameters_train(name):
    function, shape = PARAMETER_USES[name]
    check_conversion(Custom(function, p=create_parameter(*shape)), torch.randn(5, 3, 4))


def test_frozen_bare_parameter_is_a_constant():
    p = create_parameter(4).requires_grad_(False)
    module = Custom(lambda m, x: m.linear(x) * m.p, p=p, linear=nn.Linear(4, 4))
    assert len(check_conversion(module, torch.randn(5, 4)).parameters()) == 2


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize(("depth", "bidirectional"), [(1, False), (2, False), (2, True)])
def test_recurrent_modules(kind, batch_first, depth, bidirectional):
    def forward(m, x):
        zeros = torch.zeros(depth * (1 + bidirectional), x.size(0), 4, dtype=x.dtype).to(x.device)
        state = (zeros, x.new_zeros(zeros.shape)) if kind == "LSTM" else zeros.detach()
        m.rnn.flatten_parameters()
        out, state = m.rnn(x if batch_first else x.permute(1, 0, 2), state)
        h_n = state[0] if kind == "LSTM" else state
        out = out if batch_first else out.transpose(0, 1)
        return out, out[:, -1], h_n[-1], h_n.transpose(0, 1).reshape(x.size(0), -1)

    rnn = getattr(nn, kind)(3, 4, depth, batch_first=batch_first, bidirectional=bidirectional)
    check_conversion(Custom(forward, rnn=rnn), torch.randn(5, 6, 3))


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("causal", [False, True])
def test_attention_modules(batch_first, causal):
    def forward(m, tokens):
        steps = tokens.size(1)
        x = m.embedding(tokens.long()) + m.positions(torch.arange(steps, device=tokens.device))
        x = x if batch_first else x.transpose(0, 1)
        mask = torch.ones(steps, steps).triu(1).bool() if causal else None
        x = m.encoder(x + m.attention(x, x, x, attn_mask=mask)[0], mask)
        return x.mean(int(batch_first))

    options = {"batch_first": batch_first, "norm_first": causal}
    layer = nn.TransformerEncoderLayer(8, 2, 5, 0, "gelu" if causal else "relu", **options)
    module = Custom(
        forward, embedding=nn.Embedding(7, 8, padding_idx=0), positions=nn.Embedding(9, 8),
        attention=nn.MultiheadAttention(8, 4, batch_first=batch_first),
        encoder=nn.TransformerEncoder(layer, 2, nn.LayerNorm(8), enable_nested_tensor=False),
    )  # fmt: skip
    check_conversion(module, torch.randint(7, (5, 6)))


def test_transformer_chain_keeps_its_dropout():
    layer = nn.TransformerEncoderLayer(8, 2, 5, 0.25, batch_first=True)
    module = nn.Sequential(nn.Embedding(7, 8), layer).double().eval()
    network = from_torch(module)
    assert network[1].config()["dropout"] == 0.25
    assert_same_outputs(network, module, torch.randint(7, (3, 4)))


def test_recurrent_chain_takes_any_length():
    rnn = nn.LSTM(3, 4, 2, batch_first=True, dropout=0.25)
    module = Custom(lambda m, x: m.head(m.rnn(x)[1][0][-1]), rnn=rnn, head=nn.Linear(4, 2)).double()
    network = from_torch(module, torch.randn(1, 5, 3))
    names = [type(layer).__name__ for layer in network]
    assert names == ["LSTM", "Dropout", "LSTM", "Index", "Linear"]
    assert_same_outputs(network, module, torch.randn(2, 9, 3).double())


def test_module_and_random_state_are_unchanged():
    module = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(), nn.Dropout().eval())
    x = torch.randn(4, 3)
    state, random_state = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    network = from_torch(module, x)
    assert torch.equal(random_state, torch.get_rng_state())
    assert all(torch.equal(value, state[name]) for name, value in module.state_dict().items())
    assert [child.training for child in module.modules()] == [True] * 4 + [False]
    assert sum(isinstance(layer, cynn.Dropout) for layer in network) == 1


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, grad):
        return -grad


def change_through_view(m, x):
    y = x * 2
    y[:, 0].relu_()
    return y


def count_calls(m, x):
    m.count += 1
    return x


def keep_state(m, x):
    m.previous = x + getattr(m, "previous", 0)
    return m.previous


REFUSALS = {  # of (batch, 4, 4), with four rows, so that sizes alone do not reveal a mistake
    "mean": (lambda m, x: x - x.mean(0), "mix rows"),
    "mean of all": (lambda m, x: x - x.mean(), "mix rows"),
    "row": (lambda m, x: x[0], "mix rows"),
    "merged rows": (lambda m, x: x.reshape(-1, 4), "mix rows"),
    "reshaped rows": (lambda m, x: x.transpose(0, 1).reshape(x.size(0), 4, 4), "mix rows"),
    "misaligned": (lambda m, x: x + x[:, 0], "mix rows"),
    "constant rows": (lambda m, x: x + torch.arange(4.0).view(4, 1, 1), "between rows"),
    "fixed batch": (lambda m, x: x.view(4, 16), "batch size"),
    "batch size": (lambda m, x: x / x.size(0), "batch size"),
    "len": (lambda m, x: x.view(len(x), -1), r"x\.size\(0\)"),
    "batch last": (lambda m, x: x.permute(1, 2, 0), "batch axis first"),
    "unknown function": (lambda m, x: torch.cumsum(x, 1), "cumsum"),
    "branch": (lambda m, x: x if x[:, 0, 0] else -x, "value of a tensor"),
    "detach": (lambda m, x: x.detach(), "detach"),
    "data": (lambda m, x: x * m.p.data, "data"),
    "no_grad": (lambda m, x: torch.no_grad()(torch.relu)(x), "no_grad"),
    "autograd function": (lambda m, x: ReverseGradient.apply(x), "autograd"),
    "noise": (lambda m, x: x + torch.randn(4), "random"),
    "permanent dropout": (lambda m, x: F.dropout(x, 0.5), "self.training"),
    "training branch": (lambda m, x: x if m.training else x.softmax(1), "evaluation mode"),
    "view": (change_through_view, "in place"),
    "buffer": (count_calls, "buffer"),
    "state": (keep_state, "one call to the next"),
    "tied": (lambda m, x: x @ m.p @ m.p.T, "two operations"),
    "computed weight": (lambda m, x: F.linear(x, m.p * 2), "computed"),
    "untraced parameter": (lambda m, x: x * next(m.parameters()).exp(), "requires grad"),
    "cell state": (lambda m, x: m.rnn(x)[1][1][0], "c_n"),
    "initial state": (lambda m, x: m.rnn(x, (x[None, :, 0],) * 2)[0], "initial state"),
    "steps first": (lambda m, x: m.rnn(x.transpose(0, 1))[0], "batch_first"),
    "isinstance": (lambda m, x: x * 2 if type(x) is torch.Tensor else x, "differs from the module"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_refusals_name_the_cause(name):
    function, message = REFUSALS[name]
    rnn = nn.LSTM(4, 4, batch_first=True)
    module = Custom(function, p=create_parameter(4, 4), count=torch.zeros(()), rnn=rnn)
    with pytest.raises(ValueError, match=message):
        from_torch(module, torch.randn(4, 4, 4))
    assert module.count == 0
