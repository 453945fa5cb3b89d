// Runs under qemu, and calls an Arm library's kernels for `arm.py`.
//
// Its arguments are the library and a file that both processes map. It prints the address of its mapping. For each
// line of input, it then makes the `Call` at the start of that file, and prints what the kernel returned.
#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct {
    char name[64];
    int64_t integers[32]; // The arguments that are integers or pointers, in their order.
    float floats[4];
} Call;

// Linux on Arm passes floats in registers of their own, and gives every other argument a register or eight bytes of
// the stack. So a kernel finds its arguments in this one signature, and ignores the rest.
#define EIGHT_TYPES int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t
#define EIGHT(n) (n)[0], (n)[1], (n)[2], (n)[3], (n)[4], (n)[5], (n)[6], (n)[7]
typedef int Kernel(float, float, float, float, EIGHT_TYPES, EIGHT_TYPES, EIGHT_TYPES, EIGHT_TYPES);

int main(int count, char **arguments) {
    void *library = dlopen(arguments[1], RTLD_NOW);
    if (!library) {
        fprintf(stderr, "%s\n", dlerror());
        return 1;
    }
    const int file = open(arguments[2], O_RDWR);
    const Call *call = mmap(0, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    setlinebuf(stdout);
    printf("%lu\n", (uintptr_t)call);
    while (getchar() != EOF) {
        Kernel *kernel = dlsym(library, call->name);
        const float *f = call->floats;
        const int64_t *n = call->integers;
        printf("%d\n", kernel(f[0], f[1], f[2], f[3], EIGHT(n), EIGHT(n + 8), EIGHT(n + 16), EIGHT(n + 24)));
    }
    return 0;
}
