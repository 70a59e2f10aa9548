/* cynn.embed for Python extensions in C and C++. Compile with -I set to cynn.get_include(); there
 * is nothing to link. cynn_api.h lists the functions. */
#ifndef CYNN_H
#define CYNN_H

#include <Python.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "cynn_api.h"

/* Return the table of functions, which is valid for the life of the process, or NULL with a Python
 * exception set. It needs the GIL. */
static inline const cynn_api *cynn_import(void) {
    const cynn_api *api = (const cynn_api *)PyCapsule_Import("cynn.embed.API_CAPSULE", 0);
    if (api && api->size < sizeof(cynn_api)) {
        PyErr_SetString(PyExc_ImportError,
                        "this extension was compiled against a newer cynn than the installed one");
        return NULL;
    }
    return api;
}

#ifdef __cplusplus
}
#endif
#endif
