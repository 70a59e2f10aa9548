"""Each backend turns a case into a Workload, in a worker process.

A case is a `networks.Case` or a `graph_networks.GraphCase`. Peers are imported on use, so that no
process loads another library's thread pool.
"""

import io
import itertools
import subprocess
import sys
import tempfile
import warnings
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
from harness import Workload

import cynn

ONNX_CACHE_SIZE = 8  # the networks of one table
LONG_STEP_FLOPS = 1e8  # beside such a forward pass, JAX's cost per call is already negligible


def cycle_batches(step, batches):
    batches = itertools.cycle(batches)
    return Workload(lambda: step(*next(batches)), float(step(*next(batches))))


def cast_features(x, dtype):
    return x.astype(dtype) if x.dtype.kind == "f" else x  # token indices stay integers


def prepare_cynn_step(case, threads=None, dtype=np.float32):
    cynn.set_num_threads(threads)
    trainer = cynn.Trainer(case.network.astype(dtype), case.loss, case.optimizer)
    x, y = case.generate_data(case.batch)
    return cycle_batches(trainer.step, list(zip(cast_features(x, dtype), y, strict=True)))


def prepare_cynn_fit(case):
    steps = int(np.clip(2**23 // (case.batch * np.prod(case.shape)), 8, 2000))
    steps = min(steps, max(8, int(20 * LONG_STEP_FLOPS / (case.flops * case.batch))))
    x, y = (array.reshape(-1, *array.shape[2:]) for array in case.generate_data(case.batch, steps))
    trainer, epochs = cynn.Trainer(case.network, case.loss, case.optimizer), 4
    call = partial(trainer.fit, x, y, epochs=epochs, batch_size=case.batch, verbose=False)
    return Workload(call, None, epochs * steps)


def compile_torch_function(function):
    import torch

    # Dynamo caches per code object. With a copy, a call checks the guards of this case only.
    function.__code__ = function.__code__.replace()
    return torch.compile(function, dynamic=False)


def prepare_torch_step(case, threads, compiled=False):
    import torch
    import torch_reference

    torch.set_num_threads(threads)
    module = case.create_torch_module()
    loss = torch_reference.convert_loss(case.loss)
    optimizer = torch_reference.convert_optimizer(case.optimizer, module, fused=True)

    def objective(x, y):
        return loss(module(x), y)

    if compiled:
        objective = compile_torch_function(objective)

    def step(x, y):
        optimizer.zero_grad()
        value = objective(x, y)
        value.backward()
        optimizer.step()
        return value.item()

    batches = zip(*map(torch.tensor, case.generate_data(case.batch)), strict=True)
    return cycle_batches(step, list(batches))


def prepare_jax_step(case, steps, formulation=0):
    import jax
    import jax_reference

    if not (model := case.create_jax_model(formulation)):
        return None
    if case.flops * case.batch > LONG_STEP_FLOPS:
        steps = min(steps, 4)
    update, state = jax_reference.create_training_step(model, case.loss, case.optimizer)
    x, y = case.generate_data(case.batch)
    if steps == 1:
        batches, run = [jax.device_put(pair) for pair in zip(x, y, strict=True)], update
    else:
        batches = [jax.device_put((x, y))]

        def run(state, batch):
            def scan_body(state, index):
                return update(state, (batch[0][index], batch[1][index]))

            state, losses = jax.lax.scan(scan_body, state, np.arange(steps) % len(x))
            return state, losses[0]

    run = jax.jit(run, donate_argnums=0)

    def step(*batch):
        nonlocal state
        state, loss = run(state, batch)
        return loss.block_until_ready()

    return cycle_batches(step, batches)._replace(step_count=steps)


def prepare_sklearn_step(case):
    from sklearn.neural_network import MLPClassifier

    class_names = {type(layer).__name__ for layer in case.network} - {"Linear"}
    activation = {"ReLU": "relu", "Tanh": "tanh", "Sigmoid": "logistic"}.get("".join(class_names))
    if not activation or (case.loss.name, case.optimizer.name) != ("CrossEntropy", "Adam"):
        return None
    warnings.simplefilter("ignore")
    x, y = (array.reshape(-1, *array.shape[2:]) for array in case.generate_data(case.batch))
    hidden = [layer.out_features for layer in case.network[:-1:2]]
    model = MLPClassifier(
        hidden, activation, batch_size=case.batch, learning_rate_init=case.optimizer.lr,
        max_iter=8, shuffle=False, alpha=0,
    )  # fmt: skip
    return Workload(partial(model.fit, x, y), None, 8 * len(x) // case.batch)


def generate_input(case, rows):
    return case.generate_data(rows, 1)[0][0]


def create_prediction_workload(function, x):
    return Workload(partial(function, x), np.array(function(x)))


def prepare_cynn_predict(case, rows, frozen=True, dtype=np.float32):
    network, x = case.network.astype(dtype), cast_features(generate_input(case, rows), dtype)
    predict = (network.freeze(case.shape) if frozen else network).predict
    return create_prediction_workload(predict, x)


def prepare_torch_predict(case, rows, threads, compiled=False):
    import torch

    torch.set_num_threads(threads)
    module = case.create_torch_module().eval()
    x = torch.tensor(generate_input(case, rows))

    def predict():
        return module(x)

    predict = torch.inference_mode()(compile_torch_function(predict) if compiled else predict)
    return Workload(predict, predict().numpy())


def prepare_jax_predict(case, rows, formulation=0):
    import jax

    if not (model := case.create_jax_model(formulation)):
        return None
    # The parameters are constants of the compiled function, as in a frozen network.
    predict = jax.jit(lambda x: model.apply(model.parameters, model.statistics, x))
    x = jax.device_put(generate_input(case, rows))
    return create_prediction_workload(lambda x: predict(x).block_until_ready(), x)


@lru_cache(ONNX_CACHE_SIZE)
def export_onnx(case, rows):
    """Return PyTorch's export for exactly this batch size, and the input in its layout.

    This runs in the parent process, so the runtimes' workers never import PyTorch.
    """
    import torch

    (module, x), model = case.prepare_export(generate_input(case, rows)), io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module.eval(), (torch.tensor(x),), model, dynamo=False, input_names=["x"])
    return model.getvalue(), x


def prepare_onnxruntime_predict(case, rows, threads, exported):
    import onnxruntime

    model, x = exported
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    run = onnxruntime.InferenceSession(model, options).run
    return Workload(partial(run, None, {"x": x}), run(None, {"x": x})[0])


def prepare_openvino_predict(case, rows, threads, exported):
    import openvino

    model, x = exported
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    core = openvino.Core()
    try:
        request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    except RuntimeError as error:  # it cannot compile some networks with Mish
        print(f"OpenVINO skips {case.name}: {error}", file=sys.stderr)
        return None
    call = partial(request.infer, x, share_inputs=True, share_outputs=True)
    return Workload(call, np.array(call()[0]))


def prepare_ncnn_predict(case, rows, threads, exported):
    """One row only. pnnx folds the batch norms and fuses the activations."""
    import ncnn
    import pnnx

    model, x = exported
    net = ncnn.Net()
    net.opt.num_threads, net.opt.use_vulkan_compute = threads, False
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
    net.opt.use_bf16_packed = net.opt.use_bf16_storage = False
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "model.onnx").write_bytes(model)
        command = [pnnx.EXEC_PATH, "model.onnx", "fp16=0"]
        subprocess.run(command, cwd=directory, check=True, capture_output=True)
        path = f"{directory}/model.ncnn"
        if net.load_param(f"{path}.param") or net.load_model(f"{path}.bin"):
            print(f"ncnn skips {case.name}: it cannot load the converted model", file=sys.stderr)
            return None
    (input_index,), (output_index,) = net.input_indexes(), net.output_indexes()
    sample = ncnn.Mat(x[0]).clone()

    def predict():
        extractor = net.create_extractor()
        extractor.input(input_index, sample)
        return extractor.extract(output_index)[1]

    return Workload(predict, np.array(predict()).reshape(1, -1))


def vary_threads(name, prepare, **options):
    return {
        f"{name}, 1 thread": partial(prepare, threads=1, **options),
        name: partial(prepare, threads=2, **options),
    }


def get_training_backends(case, use_compile):
    """Return the peers of `Trainer.step`."""
    backends = vary_threads("PyTorch", prepare_torch_step)
    if use_compile:
        backends |= vary_threads("torch.compile", prepare_torch_step, compiled=True)
    for formulation, name in enumerate(["JAX", "JAX alternative"][: 1 + case.is_graph]):
        backends[name] = partial(prepare_jax_step, steps=1, formulation=formulation)
        backends[f"{name} scan"] = partial(prepare_jax_step, steps=64, formulation=formulation)
    return backends if case.is_graph else backends | {"scikit-learn": prepare_sklearn_step}


def get_inference_backends(case, use_compile, rows):
    """Return the peers of `Frozen.predict`."""
    vary_runtime = partial(vary_threads, exported=export_onnx(case, rows))
    backends = vary_runtime("ONNX Runtime", prepare_onnxruntime_predict)
    if not case.is_graph:
        backends |= vary_runtime("OpenVINO", prepare_openvino_predict)
        return backends | (vary_runtime("ncnn", prepare_ncnn_predict) if rows == 1 else {})
    backends |= vary_threads("PyTorch", prepare_torch_predict)
    if use_compile:
        backends |= vary_threads("torch.compile", prepare_torch_predict, compiled=True)
    alternative = partial(prepare_jax_predict, formulation=1)
    return backends | {"JAX": prepare_jax_predict, "JAX alternative": alternative}
