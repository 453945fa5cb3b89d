// Tells the caller whether the kernels can use several threads.
#include <stdint.h>

#include "kernels.h"

int has_openmp(void) {
#ifdef _OPENMP
    return 1;
#else
    return 0;
#endif
}
