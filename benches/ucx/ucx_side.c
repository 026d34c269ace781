/* UCX's cuda_ipc transport through UCT, its lowest layer. Nothing else of UCX is opened. */
#include <dlfcn.h>
#include <uct/api/uct.h>

#include "side.h"

#define UCX(call) CHECK((call) == UCS_OK)

/* The wheel exports this function and omits its header. Zeroed parameters ask for the defaults. */
ucs_status_t uct_md_mkey_pack_v2(uct_md_h, uct_mem_h, void *, size_t, const void *, void *);

/* The public path never unmaps, so the like-for-like pair comes from the module itself. */
static ucs_status_t (*map_memhandle)(void *key, int device, void **ptr, int log_level);
static ucs_status_t (*unmap_memhandle)(pid_t, uint32_t pid_ns, uint64_t base, void *ptr, int device, int cache);
enum { PID_NS_OFFSET = 192 };

size_t ucx_window = 16;

static uct_component_h component;
static uct_md_h md;
static size_t key_len;
static uct_worker_h worker;
static uct_ep_h endpoint;
static const region *regions;
static uct_rkey_t *keys;
static pid_t exporter;
static uint32_t pid_ns;

static void start(void) {
    uct_component_h *components;
    unsigned count;
    UCX(uct_query_components(&components, &count));
    for (unsigned i = 0; i < count; i++) {
        uct_component_attr_t attributes = {.field_mask = UCT_COMPONENT_ATTR_FIELD_NAME};
        UCX(uct_component_query(components[i], &attributes));
        if (!strcmp(attributes.name, "cuda_ipc")) component = components[i];
    }
    CHECK(component);
    uct_md_config_t *config;
    uct_md_attr_t attributes;
    UCX(uct_md_config_read(component, NULL, NULL, &config));
    UCX(uct_md_open(component, "cuda_ipc", config, &md));
    UCX(uct_md_query(md, &attributes));
    key_len = attributes.rkey_packed_size;
    CHECK(key_len <= sizeof regions->key);

    void *module = dlopen("libuct_cuda.so.0", RTLD_LAZY | RTLD_NOLOAD);
    CHECK(module && (map_memhandle = dlsym(module, "uct_cuda_ipc_map_memhandle")));
    CHECK((unmap_memhandle = dlsym(module, "uct_cuda_ipc_unmap_memhandle")));
}

static void register_and_pack(region *own, size_t times, int keep) {
    static const uint64_t defaults[8];
    while (times--) {
        uct_mem_h memory;
        UCX(uct_md_mem_reg(md, (void *)own->address, own->len, UCT_MD_MEM_ACCESS_ALL, &memory));
        UCX(uct_md_mkey_pack_v2(md, memory, (void *)own->address, own->len, defaults, own->key));
        if (!keep) UCX(uct_md_mem_dereg(md, memory));
    }
    own->key_len = key_len;
}

static void connect_endpoint(void) {
    ucs_async_context_t *async;
    uct_iface_config_t *config;
    uct_iface_h interface;
    uct_iface_params_t parameters = {
        .field_mask = UCT_IFACE_PARAM_FIELD_OPEN_MODE | UCT_IFACE_PARAM_FIELD_DEVICE,
        .open_mode = UCT_IFACE_OPEN_MODE_DEVICE,
        .mode.device = {.tl_name = "cuda_ipc", .dev_name = "cuda"},
    };
    UCX(ucs_async_context_create(UCS_ASYNC_MODE_THREAD_SPINLOCK, &async));
    UCX(uct_worker_create(async, UCS_THREAD_MODE_SINGLE, &worker));
    UCX(uct_md_iface_config_read(md, "cuda_ipc", NULL, NULL, &config));
    UCX(uct_iface_open(md, worker, &parameters, config, &interface));
    uct_iface_progress_enable(interface, UCT_PROGRESS_SEND | UCT_PROGRESS_RECV);

    /* An interface address begins with the pid, and the rest is the same in both processes. */
    uint64_t device_address[16] = {0}, address[16] = {0};
    UCX(uct_iface_get_device_address(interface, (uct_device_addr_t *)device_address));
    UCX(uct_iface_get_address(interface, (uct_iface_addr_t *)address));
    memcpy(address, &exporter, sizeof exporter);
    uct_ep_params_t peer = {
        .field_mask = UCT_EP_PARAM_FIELD_IFACE | UCT_EP_PARAM_FIELD_DEV_ADDR | UCT_EP_PARAM_FIELD_IFACE_ADDR,
        .iface = interface,
        .dev_addr = (uct_device_addr_t *)device_address,
        .iface_addr = (uct_iface_addr_t *)address,
    };
    UCX(uct_ep_create(&peer, &endpoint));
}

static void adopt(const region *all, size_t count, pid_t pid) {
    regions = all;
    exporter = pid;
    CHECK((keys = calloc(count, sizeof *keys)));
    for (size_t i = 0; i < count; i++) {
        uct_rkey_bundle_t bundle;
        UCX(uct_rkey_unpack(component, regions[i].key, &bundle));
        keys[i] = bundle.rkey;
    }
    memcpy(&pid_ns, (char *)keys[0] + PID_NS_OFFSET, sizeof pid_ns);
    connect_endpoint();
}

static uint64_t map_and_unmap(const uint32_t *order, size_t count) {
    void *ptr = NULL;
    for (size_t i = 0; i < count; i++) {
        UCX(map_memhandle((void *)keys[order[i]], 0, &ptr, UCS_LOG_LEVEL_ERROR));
        unmap_memhandle(exporter, pid_ns, regions[order[i]].address, ptr, 0, 1);
    }
    return (uint64_t)ptr;
}

static uint64_t from_bytes(const uint32_t *order, size_t count) {
    void *ptr = NULL;
    for (size_t i = 0; i < count; i++) {
        uct_rkey_bundle_t bundle;
        UCX(uct_rkey_unpack(component, regions[order[i]].key, &bundle));
        UCX(uct_rkey_ptr(component, &bundle, regions[order[i]].address, &ptr));
        uct_rkey_release(component, &bundle);
    }
    return (uint64_t)ptr;
}

static void completed(uct_completion_t *completion) { UCX(completion->status); }

static void put(size_t first, size_t n_regions, const cic_block *blocks, size_t count, size_t times) {
    (void)n_regions;
    while (times--) {
        uct_completion_t completion = {.func = completed, .count = (int)count, .status = UCS_OK};
        for (size_t i = 0, unseen = 0; i < count; i++) {
            size_t at = first + blocks[i].key_index;
            uct_iov_t source = {.buffer = (void *)blocks[i].local_ptr, .length = blocks[i].len, .count = 1};
            uint64_t target = regions[at].address + blocks[i].remote_offset;
            CHECK(uct_ep_put_zcopy(endpoint, &source, 1, target, keys[at], &completion) == UCS_INPROGRESS);
            if (++unseen == ucx_window) {
                uct_worker_progress(worker);
                unseen = 0;
            }
        }
        while (completion.count) uct_worker_progress(worker);
    }
}

const side ucx_side = {"UCX", start, register_and_pack, adopt, map_and_unmap, from_bytes, put, put, put};
