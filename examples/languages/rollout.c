/* A Python extension in C that feeds a network's output back to its input.
 *
 *     cc -shared -fPIC $(python3-config --includes) \
 *         -I$(python -c "import cynn; print(cynn.get_include())") rollout.c -o rollout.so
 */
#include <cynn.h>

static const cynn_api *cynn;

/* iterate(frozen, x, y, step_count) returns the point after that many steps. */
static PyObject *iterate(PyObject *module, PyObject *args) {
    PyObject *frozen;
    float point[2], next[2];
    int step_count, status = CYNN_OK;
    if (!PyArg_ParseTuple(args, "Offi", &frozen, &point[0], &point[1], &step_count)) return NULL;

    cynn_network *network = cynn->open_network(frozen);
    if (!network) return NULL;
    cynn_workspace *workspace = cynn->open_workspace(network, 1);
    cynn->close_network(network); /* a workspace keeps what it needs */
    if (!workspace) return NULL;

    Py_BEGIN_ALLOW_THREADS
    for (int step = 0; step < step_count && status == CYNN_OK; step++) {
        status = cynn->predict(workspace, sizeof(float), point, 2, next, 2);
        memcpy(point, next, sizeof(point));
    }
    Py_END_ALLOW_THREADS

    cynn->close_workspace(workspace);
    if (status != CYNN_OK) return PyErr_Format(PyExc_ValueError, "cynn status %d", status);
    return Py_BuildValue("ff", point[0], point[1]);
}

static PyMethodDef methods[] = {{"iterate", iterate, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "rollout", NULL, 0, methods};

PyMODINIT_FUNC PyInit_rollout(void) {
    cynn = cynn_import();
    return cynn ? PyModuleDef_Init(&definition) : NULL;
}
