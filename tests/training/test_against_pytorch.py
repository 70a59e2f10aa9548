import numpy as np
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_close

import cynn
from cynn.testing import cases

torch = pytest.importorskip("torch")

import torch_reference  # noqa: E402

KINDS = set(reference.ACTIVATIONS) | set(reference.LAYERS) - {"Dropout"}  # masks differ
LOSSES = [cynn.CrossEntropy, cynn.BinaryCrossEntropy, cynn.MeanSquaredError, cynn.MeanAbsoluteError]
LOSSES += [cynn.Huber, cynn.Poisson]
# A larger eps keeps Adam from amplifying the rounding error of a gradient that is exactly zero.
OPTIMIZERS = [
    lambda: cynn.SGD(0.003, weight_decay=0.1),
    lambda: cynn.SGD(0.003, momentum=0.9),
    lambda: cynn.SGD(0.003, momentum=0.5, nesterov=True),
    lambda: cynn.Adam(0.003, betas=(0.8, 0.9), eps=1e-5, weight_decay=0.1),
    lambda: cynn.AdamW(0.003, eps=1e-5, weight_decay=0.3),
]


@settings(max_examples=5 * settings().max_examples)
@given(cases(KINDS), st.sampled_from(LOSSES), st.sampled_from(OPTIMIZERS))
def test_outputs_gradients_and_updates_match_pytorch(case, make_loss, make_optimizer):
    body, x = case
    head = cynn.Linear(body.predict(x)[0].size, 3, rng=0)
    net = cynn.Sequential(body, cynn.Flatten(), head, cynn.Tanh()).astype(np.float64)
    reference_model, loss = torch_reference.ReferenceModel(net, x.shape[1:]), make_loss()
    y = np.random.default_rng(0).dirichlet(np.ones(3), len(x))
    torch_x, torch_y = torch.tensor(x, requires_grad=True), torch.tensor(y)
    torch_loss = torch_reference.convert_loss(loss)

    assert_close(net.predict(x), reference_model.module.eval()(torch_x).detach().numpy(), 1e-9, 1)
    out, torch_out = net.forward(x), reference_model.module.train()(torch_x)
    assert_close(out, torch_out.detach().numpy(), 1e-9, 1)
    torch_loss(torch_out, torch_y).backward()
    actual = {"x": net.backward(x, loss.gradient(out, y)) / len(x)} | net.gradients()
    expected = {
        name: (reference_model.tensors | {"x": torch_x})[name].grad.numpy() for name in actual
    }
    scale = max(abs(grad).max() for grad in expected.values())
    for name in actual:
        assert_close(actual[name], expected[name], 1e-8, max(scale, 1))

    trainer = cynn.Trainer(net, loss, make_optimizer(), clip_norm=2)
    optimizer = torch_reference.convert_optimizer(trainer.optimizer, reference_model.module)
    for _ in range(5):
        optimizer.zero_grad()
        value = torch_loss(reference_model.module(torch_x), torch_y)
        value.backward()
        torch.nn.utils.clip_grad_norm_(reference_model.module.parameters(), 2)
        optimizer.step()
        assert trainer.step(x, y) == pytest.approx(value.item(), abs=1e-7)
    for name, tensor in reference_model.tensors.items():
        if not name.endswith("running_var"):  # PyTorch's is unbiased
            assert_close(net.state()[name], tensor.detach().numpy(), 1e-7, 1)
