/* Keeps compiled OpenCL programs in the folder KERNEL_CACHE, since this runtime has no cache of its own.
   Without it, each test would spend ten seconds on the same kernels. Load with LD_PRELOAD. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { CONTEXT_DEVICES = 0x1081, PROGRAM_BINARY_SIZES = 0x1165, PROGRAM_BINARIES = 0x1166 };

/* The plugin builds a program right after it has created it, on the same thread. */
static __thread void *uncached_program;
static __thread char path[4096];

static void *real(const char *name) { return dlsym(dlopen("libOpenCL.so.1", RTLD_NOW), name); }

/* FNV-1a */
static uint64_t hash_of(uint32_t count, const char **texts, const size_t *lengths) {
    uint64_t hash = 0xcbf29ce484222325;
    for (uint32_t part = 0; part < count; part++) {
        size_t length = lengths && lengths[part] ? lengths[part] : strlen(texts[part]);
        for (size_t at = 0; at < length; at++) hash = (hash ^ (unsigned char)texts[part][at]) * 0x100000001b3;
    }
    return hash;
}

static void *load(void *context, FILE *file, int32_t *error) {
    int32_t (*context_info)(void *, uint32_t, size_t, void *, size_t *) = real("clGetContextInfo");
    void *(*create)(void *, uint32_t, void **, size_t *, char **, int32_t *, int32_t *) = real("clCreateProgramWithBinary");
    fseek(file, 0, SEEK_END);
    size_t size = ftell(file);
    rewind(file);
    char *binary = malloc(size);
    size = fread(binary, 1, size, file);
    fclose(file);
    void *device;
    context_info(context, CONTEXT_DEVICES, sizeof device, &device, NULL);
    void *program = create(context, 1, &device, &size, &binary, NULL, error);
    free(binary);
    return program;
}

static void save(void *program) {
    int32_t (*program_info)(void *, uint32_t, size_t, void *, size_t *) = real("clGetProgramInfo");
    size_t size;
    program_info(program, PROGRAM_BINARY_SIZES, sizeof size, &size, NULL);
    char *binary = malloc(size);
    program_info(program, PROGRAM_BINARIES, sizeof binary, &binary, NULL);
    char unfinished[sizeof path + 16];
    snprintf(unfinished, sizeof unfinished, "%s.%d", path, gettid());
    FILE *file = fopen(unfinished, "wb");
    fwrite(binary, 1, size, file);
    fclose(file);
    rename(unfinished, path);
    free(binary);
}

void *clCreateProgramWithSource(void *context, uint32_t count, const char **texts, const size_t *lengths, int32_t *error) {
    void *(*create)(void *, uint32_t, const char **, const size_t *, int32_t *) = real("clCreateProgramWithSource");
    const char *folder = getenv("KERNEL_CACHE");
    if (!folder) return create(context, count, texts, lengths, error);
    snprintf(path, sizeof path, "%s/%016lx", folder, hash_of(count, texts, lengths));
    FILE *file = fopen(path, "rb");
    if (file) return load(context, file, error);
    uncached_program = create(context, count, texts, lengths, error);
    return uncached_program;
}

int32_t clBuildProgram(void *program, uint32_t count, void **devices, const char *options, void *notify, void *data) {
    int32_t (*build)(void *, uint32_t, void **, const char *, void *, void *) = real("clBuildProgram");
    int32_t error = build(program, count, devices, options, notify, data);
    if (!error && program == uncached_program) save(program);
    uncached_program = NULL;
    return error;
}
