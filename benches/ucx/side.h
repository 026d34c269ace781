/* What the comparison asks of each library. Any failure ends the program. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/types.h>

#include "cic.h"

#define REQUIRE(condition)                                                      \
    do {                                                                        \
        if (__builtin_expect(!(condition), 0)) {                                \
            fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition); \
            exit(2);                                                            \
        }                                                                       \
    } while (0)

/* One allocation of the exporter's. */
typedef struct {
    uint64_t address;
    size_t len;
    size_t key_len;
    _Alignas(8) unsigned char key[256];
} region;

/* Each loop is inside the side, so that no indirect call is timed. `order` indexes the regions. */
typedef struct {
    const char *name;
    void (*start)(void);
    /* Registers, fills in the key, and with `keep` leaves the registration in place. */
    void (*register_and_pack)(region *own, size_t times, int keep);
    /* Takes the exporter's regions and parses their keys. */
    void (*adopt)(const region *regions, size_t count, pid_t exporter);
    /* Each returns the last pointer. */
    uint64_t (*map_and_unmap)(const uint32_t *order, size_t count);
    uint64_t (*from_bytes)(const uint32_t *order, size_t count);
    /* Writes blocks to the regions from `first` on, to completion, `times` times. */
    void (*write)(size_t first, size_t regions, const cic_block *blocks, size_t count, size_t times);
    /* Like `write`, with whatever can be done ahead done by the call with `times` of 0. */
    void (*write_again)(size_t first, size_t regions, const cic_block *blocks, size_t count, size_t times);
    void (*write_one)(size_t first, size_t regions, const cic_block *blocks, size_t count, size_t times);
} side;

extern const side ucx_side, cic_side;

/* UCX makes progress after this many puts. The comparison picks the value that suits it best. */
extern size_t ucx_window;

/* The driver, declared here so that no toolkit is needed. */
int cuInit(unsigned flags);
int cuDriverGetVersion(int *version);
int cuDeviceGetName(char *name, int len, int device);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuCtxGetCurrent(void **context);
int cuCtxSetCurrent(void *context);
int cuCtxSynchronize(void);
int cuMemAlloc_v2(uint64_t *ptr, size_t len);
int cuMemcpyHtoD_v2(uint64_t dst, const void *src, size_t len);
int cuMemcpyDtoH_v2(void *dst, uint64_t src, size_t len);
int cuMemcpyAsync(uint64_t dst, uint64_t src, size_t len, void *stream);
int cuPointerGetAttribute(void *value, int attribute, uint64_t ptr);
int cuStreamCreate(void **stream, unsigned flags);
int cuEventCreate(void **event, unsigned flags);
int cuEventRecord(void *event, void *stream);
int cuEventQuery(void *event);
