/* libcic, through its public header. */
#include "side.h"

static const region *regions;
static const cic_key **keys;

static void start(void) {}

static void register_and_pack(region *own, size_t times, int keep) {
    while (times--) {
        cic_registration *registration;
        OK(cic_register(own->address, own->len, &registration));
        OK(cic_registration_pack(registration, own->key, sizeof own->key, &own->key_len));
        if (!keep) cic_registration_free(registration);
    }
}

static void adopt(const region *all, size_t count, pid_t exporter) {
    (void)exporter;
    regions = all;
    CHECK((keys = calloc(count, sizeof *keys)));
    for (size_t i = 0; i < count; i++) OK(cic_key_unpack(all[i].key, all[i].key_len, (cic_key **)&keys[i]));
}

static inline uint64_t map_once(const cic_key *key) {
    cic_mapping mapping;
    OK(cic_map(key, 0, &mapping));
    uint64_t ptr = mapping.ptr;
    cic_unmap(&mapping);
    return ptr;
}

static uint64_t map_and_unmap(const uint32_t *order, size_t count) {
    uint64_t ptr = 0;
    for (size_t i = 0; i < count; i++) ptr = map_once(keys[order[i]]);
    return ptr;
}

static uint64_t from_bytes(const uint32_t *order, size_t count) {
    uint64_t ptr = 0;
    for (size_t i = 0; i < count; i++) {
        cic_key *key;
        OK(cic_key_unpack(regions[order[i]].key, regions[order[i]].key_len, &key));
        ptr = map_once(key);
        cic_key_free(key);
    }
    return ptr;
}

static inline void post_and_wait(cic_transfer *transfer) {
    OK(cic_transfer_post(transfer, CIC_NO_STREAM));
    OK(cic_transfer_wait(transfer, PATIENCE_MS));
}

static void write_fresh(size_t first, size_t n_regions, const cic_block *blocks, size_t count, size_t times) {
    while (times--) {
        cic_transfer *transfer;
        OK(cic_transfer_prepare(CIC_WRITE, 0, keys + first, n_regions, blocks, count, &transfer));
        post_and_wait(transfer);
        cic_transfer_free(transfer);
    }
}

static void write_again(size_t first, size_t n_regions, const cic_block *blocks, size_t count, size_t times) {
    static cic_transfer *transfer;
    if (times == 0) {
        cic_transfer_free(transfer);
        OK(cic_transfer_prepare(CIC_WRITE, 0, keys + first, n_regions, blocks, count, &transfer));
    }
    while (times--) post_and_wait(transfer);
}

static void write_one(size_t first, size_t n_regions, const cic_block *block, size_t count, size_t times) {
    static cic_key *slice;
    if (times == 0) {
        CHECK(n_regions == 1 && count == 1);
        cic_key_free(slice);
        OK(cic_key_slice(keys[first], block->remote_offset, block->len, &slice));
    }
    while (times--) OK(cic_write(slice, 0, block->local_ptr, CIC_NO_STREAM, PATIENCE_MS));
}

const side cic_side = {"libcic",   start,       register_and_pack, adopt, map_and_unmap,
                       from_bytes, write_fresh, write_again,       write_one};
