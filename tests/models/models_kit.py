"""Small models whose outputs NumPy can work out."""

import itertools

import flatbuffers
import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as lite
from onnx import helper, numpy_helper


def tensor(name, dtype, shape):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def write(path, nodes, inputs, outputs, weights=None, **options):
    initializers = [numpy_helper.from_array(value, name) for name, value in (weights or {}).items()]
    graph = helper.make_graph(nodes, "test", inputs, outputs, initializers)
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), path, **options)
    return path


def rows(count, width, seed=1):
    return np.random.default_rng(seed).standard_normal((count, width), np.float32)


def layers(path, widths=(4, 3), batch="n", seed=0, **options):
    """Multiplies x by a matrix for each layer. Returns the matrices."""
    pairs = list(itertools.pairwise(widths))
    weights = {f"w{n}": rows(*pair, seed=(seed, n)) / np.float32(pair[0] ** 0.5) for n, pair in enumerate(pairs)}
    names = ["x", *(f"h{n}" for n in range(len(pairs) - 1)), "y"]
    nodes = [helper.make_node("MatMul", [names[n], f"w{n}"], [names[n + 1]]) for n in range(len(pairs))]
    inputs, outputs = [tensor("x", "f4", [batch, widths[0]])], [tensor("y", "f4", [batch, widths[-1]])]
    write(path, nodes, inputs, outputs, weights, **options)
    return list(weights.values())


def through(weights, x):
    for weight in weights:
        x = x @ weight
    return x


def sum_and_difference(path, dtype="f4"):
    nodes = [helper.make_node("Add", ["a", "b"], ["sum"]), helper.make_node("Sub", ["a", "b"], ["difference"])]
    a, b, *outputs = (tensor(name, dtype, ["n", 2]) for name in ("a", "b", "sum", "difference"))
    return write(path, nodes, [a, b], outputs)


def outer_product(path):
    """A tiny file that needs 4 n² bytes for n rows. It gives each row's products with all rows, summed."""
    nodes = [
        helper.make_node("Transpose", ["x"], ["t"]),
        helper.make_node("Mul", ["x", "t"], ["square"]),
        helper.make_node("ReduceSum", ["square", "axes"], ["y"]),
    ]
    return write(path, nodes, [tensor("x", "f4", ["n", 1])], [tensor("y", "f4", ["n", 1])], {"axes": np.array([1])})


def lite_doubler(path, *, batch=-1, width=3, quantised=False, signature=False):
    """y = x + x. Quantised, x has the scale 0.1 and the zero point 3, and y 0.2 and -5."""
    tensors = []
    for name, scale, zero in (("x", 0.1, 3), ("y", 0.2, -5)):
        each = lite.TensorT()
        each.name, each.shape, each.shapeSignature = name, [abs(batch), width], [batch, width]
        each.type = lite.TensorType.INT8 if quantised else lite.TensorType.FLOAT32
        if quantised:
            each.quantization = lite.QuantizationParametersT()
            each.quantization.scale, each.quantization.zeroPoint = [scale], [zero]
        tensors.append(each)
    add, graph, model = lite.OperatorT(), lite.SubGraphT(), lite.ModelT()
    add.inputs, add.outputs = [0, 0], [1]
    add.builtinOptionsType, add.builtinOptions = lite.BuiltinOptions.AddOptions, lite.AddOptionsT()
    graph.tensors, graph.inputs, graph.outputs, graph.operators = tensors, [0], [1], [add]
    model.version, model.subgraphs, model.buffers = 3, [graph], [lite.BufferT()]
    model.operatorCodes = [lite.OperatorCodeT()]  # Its default is ADD.
    if signature:
        named, given, taken = lite.SignatureDefT(), lite.TensorMapT(), lite.TensorMapT()
        given.name, taken.name, taken.tensorIndex = "features", "doubled", 1
        named.signatureKey, named.inputs, named.outputs = "serving_default", [given], [taken]
        model.signatureDefs = [named]
    return _write_lite(path, model)


def lite_dense(path, weight):
    """y = x @ weight."""
    tensors, (width, height) = [], weight.shape
    for name, shape, buffer in (("x", [-1, width], 0), ("w", [height, width], 1), ("y", [-1, height], 0)):
        tensors.append(each := lite.TensorT())
        each.name, each.shape, each.shapeSignature, each.buffer = name, [abs(size) for size in shape], shape, buffer
    dense, graph, model, data = lite.OperatorT(), lite.SubGraphT(), lite.ModelT(), lite.BufferT()
    dense.inputs, dense.outputs = [0, 1, -1], [2]
    dense.builtinOptionsType = lite.BuiltinOptions.FullyConnectedOptions
    dense.builtinOptions, code = lite.FullyConnectedOptionsT(), lite.OperatorCodeT()
    code.builtinCode = code.deprecatedBuiltinCode = lite.BuiltinOperator.FULLY_CONNECTED
    data.data = np.frombuffer(weight.T.tobytes(), np.uint8)
    graph.tensors, graph.inputs, graph.outputs, graph.operators = tensors, [0], [2], [dense]
    model.version, model.subgraphs, model.buffers, model.operatorCodes = 3, [graph], [lite.BufferT(), data], [code]
    return _write_lite(path, model)


def _write_lite(path, model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    path.write_bytes(builder.Output())
    return path
