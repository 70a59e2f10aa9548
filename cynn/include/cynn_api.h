/* The declarations of cynn.h. They use no preprocessor directive, so cffi's cdef reads this file.
 * Members are only ever appended. embed.pxd and docs/embedding.md describe the functions. */

typedef struct cynn_network cynn_network;
typedef struct cynn_workspace cynn_workspace;
typedef struct cynn_learner cynn_learner;

enum cynn_status {
    CYNN_OK = 0,
    CYNN_NULL_POINTER = 1,
    CYNN_WRONG_DTYPE = 2,
    CYNN_WRONG_SIZE = 3,
    CYNN_OVERLAP = 4,
    CYNN_IN_USE = 5,
    CYNN_NOT_FINITE = 6,
    CYNN_INVALID_INDEX = 7,
    CYNN_UNSUPPORTED = 8
};

typedef struct cynn_api {
    size_t size; /* of this table in the installed cynn, in bytes */

    /* These acquire the GIL if necessary. frozen, trainer and the shapes are PyObject pointers.
     * On failure, an open function returns NULL and sets a Python exception. */
    cynn_network *(*open_network)(void *frozen);
    void (*close_network)(cynn_network *network);
    cynn_workspace *(*open_workspace)(const cynn_network *network, ptrdiff_t rows);
    void (*close_workspace)(cynn_workspace *workspace);
    cynn_learner *(*open_learner)(void *trainer, void *sample_shape, void *target_shape,
                                  ptrdiff_t rows);
    void (*close_learner)(cynn_learner *learner);

    /* These need no GIL, and allocate nothing. An int result is a cynn_status. itemsize is
     * sizeof(float) or sizeof(double), and each other size counts elements. */
    ptrdiff_t (*input_size)(const cynn_network *network);
    ptrdiff_t (*output_size)(const cynn_network *network);
    int (*predict)(cynn_workspace *workspace, int itemsize, const void *x, ptrdiff_t x_size,
                   void *out, ptrdiff_t out_size);
    int (*vjp)(cynn_workspace *workspace, int itemsize, const void *x, ptrdiff_t x_size,
               const void *next_grad, ptrdiff_t next_grad_size, void *grad, ptrdiff_t grad_size);
    int (*jacobian)(cynn_workspace *workspace, int itemsize, const void *x, ptrdiff_t x_size,
                    void *result, ptrdiff_t result_size);
    int (*step)(cynn_learner *learner, int itemsize, const void *x, ptrdiff_t x_size,
                const void *y, ptrdiff_t y_size, double *loss);
    int (*process)(cynn_workspace *workspace, int itemsize, const void *x, ptrdiff_t x_size,
                   void *out, ptrdiff_t out_size);
    int (*reset_state)(cynn_workspace *workspace);
} cynn_api;
