// A Python extension in C++ that streams a signal through a network, in blocks.
//
//     c++ -shared -fPIC $(python3-config --includes)
//         -I$(python -c "import cynn; print(cynn.get_include())") effect.cpp -o effect.so
#include <cynn.h>

#include <algorithm>
#include <array>
#include <memory>

static const cynn_api *cynn;
constexpr Py_ssize_t block_steps = 64;

// apply(frozen, signal) replaces a contiguous float32 signal by the network's output.
static PyObject *apply(PyObject *, PyObject *args) {
    PyObject *frozen;
    Py_buffer buffer;
    if (!PyArg_ParseTuple(args, "Ow*", &frozen, &buffer)) return nullptr;
    std::unique_ptr<Py_buffer, void (*)(Py_buffer *)> signal(&buffer, PyBuffer_Release);
    if (signal->itemsize != sizeof(float)) return PyErr_Format(PyExc_ValueError, "need float32");

    std::unique_ptr<cynn_network, void (*)(cynn_network *)> network(
        cynn->open_network(frozen), cynn->close_network);
    if (!network) return nullptr;
    std::unique_ptr<cynn_workspace, void (*)(cynn_workspace *)> workspace(
        cynn->open_workspace(network.get(), block_steps), cynn->close_workspace);
    if (!workspace) return nullptr;

    auto *samples = static_cast<float *>(signal->buf);
    const Py_ssize_t step_count = signal->len / signal->itemsize;
    std::array<float, block_steps> out;
    for (Py_ssize_t start = 0; start < step_count; start += block_steps) {
        const Py_ssize_t count = std::min(block_steps, step_count - start);
        if (int status = cynn->process(workspace.get(), sizeof(float), samples + start, count,
                                       out.data(), count))
            return PyErr_Format(PyExc_ValueError, "cynn status %d", status);
        std::copy_n(out.begin(), count, samples + start);
    }
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {{"apply", apply, METH_VARARGS, nullptr}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "effect", nullptr, 0, methods};

PyMODINIT_FUNC PyInit_effect() {
    cynn = cynn_import();
    return cynn ? PyModuleDef_Init(&definition) : nullptr;
}
