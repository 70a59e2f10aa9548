"""Small ONNX graphs that cover the importer's operators, for its tests and as fuzzing seeds."""

import re

import numpy as np
import onnx

IMAGE, SIGNAL, TABLE = "float[N, 4, H, W] x", "float[N, T, 3] x", "float[N, 6] x"
OPEN_SIZES = {"H": 9, "W": 6, "T": 7}


def parse_model(body, inputs=IMAGE, outputs="y", opset=19):
    """Parse ONNX's text syntax, with inline constants for brevity.

    ``$2x3`` is a random weight of that shape, ``$+2`` a positive one, ``${1, 2}`` a list, and
    ``$(1)`` a scalar. Literals are floats if they contain a point, and otherwise integers.
    """
    rng, initializers = np.random.default_rng(0), []
    dtype = np.float64 if "double" in inputs else np.float32

    def add_initializer(match):
        text = match[1]
        if text[0] in "{(":
            array = np.array(re.findall(r"[^\s,]+", text[1:-1]), dtype if "." in text else np.int64)
            array = array if text[0] == "{" else array[0]
        else:
            array = rng.normal(0, 0.5, [int(size) for size in text.split("x")]).astype(dtype)
            array = abs(array) + 0.5 if text[0] == "+" else array
        initializers.append(onnx.numpy_helper.from_array(array, f"c{len(initializers)}"))
        return initializers[-1].name

    body = re.sub(r"\$(\{.*?\}|\(.*?\)|\+?[\dx]+)", add_initializer, body)
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": {opset}, "ai.onnx.ml": 1]> '
        f"g ({inputs}) => ({outputs}) {{ {body} }}"
    )
    model.graph.initializer.extend(initializers)
    return model


def create_inputs(model, row_count=3, **sizes):
    """Return a random array for each input. Integers are from 1 to 4."""
    rng, sizes, arrays = np.random.default_rng(1), OPEN_SIZES | sizes, {}
    initializer_names = {initializer.name for initializer in model.graph.initializer}
    for declaration in model.graph.input:
        if declaration.name not in initializer_names:
            tensor_type = declaration.type.tensor_type
            shape = [axis.dim_value or sizes[axis.dim_param] for axis in tensor_type.shape.dim[1:]]
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor_type.elem_type)
            array = rng.normal(size=(row_count, *shape))
            array = array if dtype.kind == "f" else rng.integers(1, 5, array.shape)
            arrays[declaration.name] = array.astype(dtype)
    return arrays


def run_onnxruntime(model, inputs):
    """Return the outputs by name. Rows run separately, which also suits a fixed batch of 1."""
    import onnxruntime  # fuzzing does not need it

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    rows = [
        session.run(None, {name: x[row : row + 1] for name, x in inputs.items()})
        for row in range(len(next(iter(inputs.values()))))
    ]
    names = [output.name for output in model.graph.output]
    return dict(zip(names, map(np.concatenate, zip(*rows, strict=True)), strict=True))


def _resize(attributes, arguments):
    return (f"y = Resize<{attributes}>(x, , {arguments})",)


_END = 2**63 - 1
_TIME_MAJOR = "t = Transpose<perm = [1, 0, 2]>(x) "

# The arguments of `parse_model`. These graphs work at any size of their open axes.
SIZE_INDEPENDENT_GRAPHS = {
    "same upper": ('y = Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, $3x4x3x3, $3)',),
    "same lower": ('y = Conv<auto_pad = "SAME_LOWER">(x, $3x4x2x4)',),
    "same pool": (
        'y = MaxPool<auto_pad = "SAME_UPPER", kernel_shape = [3, 3], strides = [2, 2]>(x)',
    ),
    "ceil mode": ("y = MaxPool<kernel_shape = [3, 2], strides = [3, 2], ceil_mode = 1>(x)",),
    "ceil mode with pads": (
        "y = AveragePool<kernel_shape = [3, 3], strides = [2, 3], pads = [1, 1, 1, 1], "
        "ceil_mode = 1, count_include_pad = 1>(x)",
    ),
    "pad before ceil mode": (
        "a = Pad(x, ${0, 0, 2, 2, 0, 0, 2, 2}) "
        "y = AveragePool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1>(a)",
    ),
    "pad before conv": ("a = Pad(x, ${0, 0, 2, 0, 0, 0, 1, 3}) y = Conv(a, $2x4x3x3)",),
    "pad and crop": ("y = Pad(x, ${0, 1, -1, 2, 0, 0, 2, -2})",),
    "reflect": ('y = Pad<mode = "reflect">(x, ${0, 0, 1, 2, 0, 0, 2, 1})',),
    "edge": ('y = Pad<mode = "edge">(x, ${2, 1}, , ${-1})',),
    "transposed convolution": (
        "a = ConvTranspose<strides = [2, 3], pads = [0, 2, 1, 0], output_padding = [1, 0], "
        "group = 2>(x, $4x3x3x3) y = Add(a, $6x1x1)",
    ),
    "same transposed": (
        'y = ConvTranspose<strides = [2, 2], auto_pad = "SAME_UPPER">(x, $4x2x3x3)',
    ),
    "nearest": _resize('mode = "nearest"', "${1.0, 1, 2, 3}"),
    "bilinear": _resize('mode = "linear"', "${1.0, 1, 2, 2}"),
    "aligned corners": _resize(
        'mode = "linear", coordinate_transformation_mode = "align_corners"', "${1.0, 1, 3, 2}"
    ),
    "depth to space": ("y = DepthToSpace<blocksize = 2>(x)",),
    "space to depth": (
        "a = Slice(x, ${0, 0}, ${6, 6}, ${2, 3}) y = SpaceToDepth<blocksize = 2>(a)",
    ),
    "pixel shuffle": ('a = Conv(x, $8x4x1x1) y = DepthToSpace<blocksize = 2, mode = "CRD">(a)',),
    "slice": (
        f"y = Slice(x, ${{1, -2, -1}}, ${{{_END}, {-_END}, 1}}, ${{1, 2, 3}}, ${{2, -1, -2}})",
    ),
    "gather": ("a = Gather<axis = 1>(x, ${3, 0, -1}) y = Gather<axis = -1>(a, $(-1))",),
    "trunk": (
        "a = Conv<pads = [1, 1, 1, 1]>(x, $6x4x3x3) b, c = Split<axis = 1>(a, ${2, 4}) "
        "d = Mul(c, x) e = PRelu(b, $2x1x1) f = Concat<axis = 1>(d, x, e) g = HardSigmoid(f) "
        "h = Pad(g, ${0, 1, 0, 0, 0, 0, 1, 0}) i = Resize(h, , ${1.0, 1, 2, 2}) "
        "j = Slice(i, ${1}, ${-1}, ${3}) k = Softmax<axis = 1>(j) y = Conv(k, $2x11x3x3)",
    ),
    "channels last": (
        "a = Transpose<perm = [0, 3, 1, 2]>(x) b = Conv(a, $5x3x3x3, $5) "
        "c = Transpose<perm = [0, 2, 3, 1]>(b) d = Mul(c, $5) e = Clip(d, $(0.0), $(0.6)) "
        "f = Transpose<perm = [0, 3, 1, 2]>(e) g = GlobalAveragePool(f) h = Squeeze(g, ${2, 3}) "
        "y = MatMul(h, $5x2)",
        "float[N, H, W, 3] x",
    ),
    "reductions": (
        "a = ReduceMax(x, ${2}) b = ReduceMin(x, ${1, 3}) c = ReduceL2(x, ${-1}) "
        "d = ReduceMean(x, ${1}) e = GlobalMaxPool(x) f = Sum(a, b, c, d, e) "
        "y = ReduceSum<keepdims = 0>(f, ${2})",
    ),
    "normalization": (
        "a = InstanceNormalization(x, $4, $4) y = BatchNormalization(a, $4, $4, $4, $+4)",
    ),
    "detection heads": (
        "a = Conv(x, $4x4x3x3) b = Transpose<perm = [0, 2, 3, 1]>(a) s = Shape<end = 1>(b) "
        "t = Concat<axis = 0>(s, ${-1, 2}) c = Reshape(b, t) "
        "d = Conv<strides = [2, 2]>(a, $6x4x1x1) e = Transpose<perm = [0, 2, 3, 1]>(d) "
        "f = Reshape(e, t) boxes = Concat<axis = 1>(c, f) scores = Softmax<axis = 2>(boxes)",
        IMAGE, "scores, boxes",
    ),
    "temporal convolution": (
        "a = Conv<dilations = [2]>(x, $5x1x3, $5) b = PRelu(a, $1x1) c = Conv(x, $5x1x1) "
        f"d = Slice(c, ${{4}}, ${{{_END}}}, ${{2}}) y = Add(b, d)",
        "float[1, 1, T] x",
    ),
    "merged rows": (
        "a = Reshape(x, ${-1, 3}) b = Gemm(a, $3x4, $4) c = Relu(b) s = Shape<end = 1>(x) "
        "t = Concat<axis = 0>(s, ${-1, 4}) y = Reshape(c, t)",
        SIGNAL,
    ),
    "lstm": (
        _TIME_MAJOR + 'a, h = LSTM<hidden_size = 2, direction = "bidirectional">'
        "(t, $2x8x3, $2x8x2, $2x16) b = Transpose<perm = [0, 2, 1, 3]>(a) "
        "c = Reshape(b, ${0, 0, -1}) y = Transpose<perm = [1, 0, 2]>(c) "
        "z = Transpose<perm = [1, 0, 2]>(h)",
        SIGNAL, "y, z",
    ),
    "reversed gru": (
        _TIME_MAJOR + 'a, h = GRU<hidden_size = 2, direction = "reverse", linear_before_reset = 1>'
        "(t, $1x6x3, $1x6x2, $1x12) y = Transpose<perm = [2, 0, 1, 3]>(a) z = Squeeze(h, ${0})",
        SIGNAL, "y, z",
    ),
    "sequence lengths": (
        _TIME_MAJOR + "a, h = LSTM<hidden_size = 2>(t, $1x8x3, $1x8x2, , n) y = Squeeze(h, ${0})",
        SIGNAL + ", int32[N] n",
    ),
    "embedding": (
        "i = Cast<to = 6>(x) a = Gather($5x3, i) y = ReduceMean<keepdims = 0>(a, ${1})",
        "int64[N, T] x",
    ),
    "arithmetic": (
        "a = Sub($6, x) b = Div($1x6, a) c = Max(b, $6, $(-1.0)) d = Min(c, x) e = Abs(d) "
        "f = Pow(e, $+6) g = Mul(f, $6) h = Mean(g, x) i = Selu(h) j = Softsign(i) y = Celu(j)",
        TABLE,
    ),
    "policy": (
        "a = Sub(x, $6) b = Div(a, $+6) c = Clip<min = -1.0, max = 1.0>(b) d = Concat<axis = 1>(c) "
        "e = Gemm<transB = 1>(d, $8x6, $8) f = Sigmoid(e) g = Mul(e, f) "
        "h, i = Split<axis = -1>(g) y = Tanh(h)",
        TABLE, "y", 9,
    ),
    "log probability": (
        "m = MatMul(x, $6x2) s = Shape(m) ones = ConstantOfShape(s) a = Add(ones, $+2) b = Log(a) "
        "c = Div(m, a) d = Sub(c, b) y = ReduceLogSumExp(d, ${1})",
        "float[N, 6] x", "y",
    ),
    "attention": (
        "q = MatMul(x, $3x3) k = Transpose<perm = [0, 2, 1]>(x) a = MatMul(q, k) p = Softmax(a) "
        "b = MatMul(p, x) c = Transpose<perm = [0, 2, 1]>(b) y = MatMul($2x3, c)",
        SIGNAL,
    ),
    "passed state": (
        "a = Flatten(x) y = Gemm(a, $6x2, $2) z = Identity(s)", TABLE + ", float[N] s", "y, z", 9
    ),
    "columns": (
        "c = Cast<to = 11>(b) d = Concat<axis = 1>(a, c) e = Sub(d, $2) f = Div(e, $+2) "
        "g = MatMul(f, $2x1) h = Add(g, $1x1) y = Reshape(h, ${-1, 1})",
        "double[N, 1] a, int64[N, 1] b", "double[N, 1] y",
    ),
    "scaler": (
        "f = ai.onnx.ml.FeatureVectorizer<inputdimensions = [2, 1]>(a, b) "
        "g = ai.onnx.ml.ArrayFeatureExtractor(f, ${2, 0}) "
        "y = ai.onnx.ml.Scaler<offset = [1.0, 2.0], scale = [0.5, 3.0]>(g)",
        "float[N, 2] a, float[N, 1] b",
    ),
}  # fmt: skip

# The layers of these graphs depend on the sizes at import.
SIZE_DEPENDENT_GRAPHS = {
    "strided same lower": ('y = Conv<auto_pad = "SAME_LOWER", strides = [2, 2]>(x, $3x4x3x3)',),
    "output shape": ("y = ConvTranspose<strides = [2, 2], output_shape = [18, 12]>(x, $4x2x3x3)",),
    "divided by width": ("s = Shape<start = 3>(x) f = Cast<to = 1>(s) y = Div(x, f)",),
    "first half": ("s = Shape<start = 3>(x) e = Div(s, ${2}) y = Slice(x, ${0}, e, ${3})",),
    "equal split": ("y, z = Split<axis = 3, num_outputs = 2>(x)", IMAGE, "y, z"),
    "swapped sizes": ("s = Shape(x) t = Gather(s, ${0, 1, 3, 2}) y = Reshape(x, t)",),
    "sub-pixel": (
        "a = Conv(x, $8x4x1x1) b = Reshape(a, ${-1, 2, 2, 2, 9, 6}) "
        "c = Transpose<perm = [0, 1, 4, 2, 5, 3]>(b) d = Reshape(c, ${-1, 2, 18, 12}) "
        "y = Conv(d, $2x2x1x1)",
    ),
    "target sizes": _resize('mode = "linear", axes = [2, 3]', ", ${18, 12}"),
    "sizes from shape": (
        "s = Shape(x) t = Add(s, ${0, 0, 4, -1}) y = Resize(x, , , t)",
    ),
    "fractional nearest": _resize('nearest_mode = "ceil"', "${1.0, 1, 1.5, 0.6}"),
    "fractional linear": _resize(
        'mode = "linear", coordinate_transformation_mode = "asymmetric"', "${1.0, 1, 0.7, 2.5}"
    ),
    "padding value": ("y = Pad(x, ${0, 0, 1, 0, 0, 0, 0, 2}, $(1.5))",),
    "tile": ("a = Tile(x, ${1, 1, 2, 1}) b = Unsqueeze(a, ${1}) y = Expand(b, ${2, 1, 1, 1})",),
    "class token": (
        "n = Shape<end = 1>(x) s = Concat<axis = 0>(n, ${1, 1}) a = Expand($1x2x3, s) "
        "y = Concat<axis = 1>(a, x, a)",
        SIGNAL,
    ),
    "flattened softmax": ("y = Softmax<axis = 2>(x)", IMAGE, "y", 11),
    "layer norm": ("y = LayerNormalization<axis = 2>(x, $9x6, $9x6)",),
}  # fmt: skip
