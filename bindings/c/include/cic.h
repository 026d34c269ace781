// cuda-ipc-cache: share GPU memory between processes.
//
// - Any thread may make any call, with or without a CUDA context. The first call that needs the
//   driver initialises the library, and exit needs no call at all.
// - A call that fails has undone what it had done, and has zeroed its `out`.
// - A NULL pointer gives CIC_ERROR_INVALID_ARGUMENT, unless the call gives it a meaning. An array
//   of length 0 may be NULL. Each `_free` takes NULL, and works until the process ends.
// - A `device` is a CUDA ordinal of this process. A stream is a CUstream or a cudaStream_t, where
//   NULL is the legacy default stream. A `timeout_ms` may be 0 or CIC_FOREVER.
// - Callbacks must not throw or longjmp.
//
// Generated from bindings/c/src. To update: UPDATE_HEADER=1 cargo test -p cuda-ipc-cache-c header

#ifndef CIC_H
#define CIC_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// In place of a stream: there is no GPU work to wait for.
#define CIC_NO_STREAM ((void *)-1)

// In place of a timeout: no limit but the watchdog's.
#define CIC_FOREVER UINT32_MAX

// Settings, for `cic_init`.
typedef struct cic_config cic_config;

// A range of this process's GPU memory that peers may map.
typedef struct cic_registration cic_registration;

// Device memory with its registration, for programs whose own allocator cannot share.
typedef struct cic_buffer cic_buffer;

// Names a range of a peer's GPU memory, and admits whoever holds it. Treat it as a secret.
typedef struct cic_key cic_key;

// A key, and the layout of the array in its range. Treat it as a secret.
typedef struct cic_array_key cic_array_key;

// The local side of a paged cache, checked once for many transfers.
typedef struct cic_local_pages cic_local_pages;

// Ranges of GPU memory on their way to other processes.
typedef struct cic_shared cic_shared;

// A share's ranges, mapped in this process.
typedef struct cic_opened cic_opened;

// Keys that one user of the cache expects to need, such as an agent of a data mover.
typedef struct cic_working_set cic_working_set;

// A read or a write of a list of blocks, checked once and posted any number of times.
typedef struct cic_transfer cic_transfer;

// Gathers blocks that come one at a time into batches.
typedef struct cic_queue cic_queue;

// A CUDA event that lets a stream of one process wait for a stream of another.
typedef struct cic_ipc_event cic_ipc_event;

// Receives small messages from peers, in the order in which each process sent them.
typedef struct cic_mailbox cic_mailbox;

// Sends small messages to one mailbox.
typedef struct cic_notifier cic_notifier;

// A loop of the host's under the watchdog.
typedef struct cic_progress cic_progress;

// For `cic_buffer_new`: the most widely shareable memory that the GPU has.
#define CIC_KIND_ANY -1

// From `cudaMalloc` or `cuMemAlloc`.
#define CIC_KIND_LEGACY 0

// From `cuMemCreate`, shared by POSIX fd.
#define CIC_KIND_VMM_FD 1

// From `cuMemCreate`, shared by fabric handle.
#define CIC_KIND_VMM_FABRIC 2

// From a memory pool, shared by POSIX fd.
#define CIC_KIND_POOL_FD 3

// From a memory pool, shared by fabric handle.
#define CIC_KIND_POOL_FABRIC 4

// The watchdog has given up on something.
#define CIC_LOG_ERROR 1

// Something failed, and no caller could be told.
#define CIC_LOG_WARN 2

// Worth knowing in normal use.
#define CIC_LOG_INFO 3

// For finding faults.
#define CIC_LOG_DEBUG 4

// Everything.
#define CIC_LOG_TRACE 5

// Peers may only read. Each call that would write gives `CIC_ERROR_READ_ONLY`, and in other processes
// VMM memory is mapped so that a kernel's write faults. It guards against mistakes, not against peers.
#define CIC_REGISTER_READ_ONLY 1

// For VMM memory whose pages may be swapped unannounced. Each call that uses such keys first asks
// the exporter, once for all of them, about the chunks that it touches.
#define CIC_REGISTER_CHECKED 2

// For a VMM range that has holes after its first chunk, or will have. A copy that touches a hole gives
// `CIC_ERROR_SUSPENDED`.
#define CIC_REGISTER_ELASTIC 4

// Room for any mailbox address, and for any key but a portable one or one made from handles.
#define CIC_KEY_CAP 255

// `CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR`
#define CIC_HANDLE_FD 1

// `CU_MEM_HANDLE_TYPE_FABRIC`
#define CIC_HANDLE_FABRIC 8

// For `cic_shared_open`: the GPU that holds each range if this process sees it, and otherwise the
// thread's current one.
#define CIC_DEVICE_ANY -1

// From the peer's memory to local memory.
#define CIC_READ 0

// From local memory to the peer's.
#define CIC_WRITE 1

// The library's choice for the shape.
#define CIC_METHOD_AUTO 0

// The driver's own copies: `cuMemcpyBatchAsync` for blocks, and 2D copies for strided arrays.
#define CIC_METHOD_BATCH 1

// The library's kernels, which take any number of blocks and strided arrays in a launch.
#define CIC_METHOD_KERNEL 2

// `start`: takes one position, and removes the axis.
#define CIC_INDEX_AT 0

// `start:stop:step`.
#define CIC_INDEX_SLICE 1

// `:`, the whole axis.
#define CIC_INDEX_ALL 2

// `None`: inserts an axis of size 1.
#define CIC_INDEX_NEW_AXIS 3

// `...`: all of each axis that the other items leave.
#define CIC_INDEX_ELLIPSIS 4

// In place of a token axis: both sides have one block size.
#define CIC_NO_AXIS 64

// An exporter took back `key`, which this process had mapped. End its leases: the exporter waits.
#define CIC_EVENT_REVOKED 1

// `peer`, whose keys or mailbox this process used, has exited. End its leases: they pin its memory.
#define CIC_EVENT_PEER_GONE 2

// The watchdog of `peer` has given up on one of its operations.
#define CIC_EVENT_PEER_HUNG 3

// The work that `cic_try_map` started for `key` and `device` has ended. Call it again.
#define CIC_EVENT_MAP_DONE 4

// The last importer has let go of `key`, whose `cic_revoke` had timed out.
#define CIC_EVENT_REVOKE_DONE 5

// The transfer posted with `tag` has ended with `status`.
#define CIC_EVENT_TRANSFER_DONE 6

// The queue was full, and `lost` events were dropped here. Poll whatever is outstanding.
#define CIC_EVENT_OVERFLOW 7

// `peer`, which mapped this process's memory, has exited. What was kept for it can go.
#define CIC_EVENT_IMPORTER_GONE 8

// An exporter is about to give up the pages behind `key`. End its leases: the exporter waits. The key
// stays good.
#define CIC_EVENT_SUSPENDED 9

// `key`, which this process has found suspended, can be used again at the same address.
#define CIC_EVENT_RESUMED 10

// An exporter has swapped pages under a lease of `key` unannounced, so the lease shows the old ones,
// and pins them. End it, or call `cic_mapping_check_pages`.
#define CIC_EVENT_PAGES_CHANGED 11

// The longest notification, in bytes.
#define CIC_MAX_NOTIFICATION 61440

// The most blocks in one transfer. A prepared transfer takes 32 bytes for each.
#define CIC_MAX_BLOCKS (1 << 24)

// `CIC_OK`, or the class of a failure. `cic_last_error` has its cause and cure.
typedef int32_t cic_status;

// A process, named by 128 random bits. Logs show the bytes in order, in hex.
typedef struct {
  uint8_t bytes[16];
} cic_peer_id;

// The loaded driver.
typedef struct {
  // Its CUDA version, as 1000 * major + 10 * minor.
  int version;
  // How many GPUs this process sees.
  int devices;
  // Whether it has `cuMemcpyBatchAsync`.
  bool batch_copy;
} cic_driver_info;

// One GPU.
typedef struct {
  // The product name.
  char name[256];
  // The same in every process, which the ordinal is not.
  uint8_t uuid[16];
  // Bit `n` is set if it can reach the memory of another GPU, of ordinal `n`.
  uint64_t peers;
  // Bit `k` is set if it claims the `CIC_KIND_` `k`. Fabric kinds also need an IMEX channel.
  uint32_t kinds;
} cic_device_info;

// Takes a `CIC_LOG_` level and one line with no newline, valid during the call. It runs on any
// thread, on several at once, and must make no call into this library.
typedef void (*cic_log_callback)(int level, const char *message, void *data);

// Called once, on any thread, when the library no longer needs `data`.
typedef void (*cic_release_callback)(void *data);

// A part of a registration whose chunks have been swapped, mapped or unmapped.
typedef struct {
  // The registration.
  cic_registration *registration;
  // Where the part starts in its range.
  size_t offset;
  // The length of the part in bytes.
  size_t len;
} cic_swap;

// Names a registration in events. Every slice of a key has the same id. It is no secret.
typedef struct {
  // The process that owns the memory.
  cic_peer_id exporter;
  // Tells that process's registrations apart.
  uint64_t serial;
} cic_key_id;

// A key's exporter, range and kind.
typedef struct {
  // Its exporter and registration.
  cic_key_id id;
  // Where the range starts in the exporter's address space.
  uint64_t remote_address;
  // The length of the range in bytes.
  size_t len;
  // A `CIC_KIND_`.
  int kind;
  // Whether the exporter knows of this key's mappings and can take them back.
  bool watched;
  // Whether the memory may only be read.
  bool read_only;
  // Whether each call that uses the key first asks the exporter about its pages.
  bool checked;
} cic_key_info;

// Who owns the memory behind a handle, in a data mover's own terms.
typedef struct {
  // The exporter. It must differ between any two runs, so a pid will not do.
  cic_peer_id peer;
  // Never used for another allocation of that process: `CU_POINTER_ATTRIBUTE_BUFFER_ID`.
  uint64_t buffer_id;
  // The allocation's base in that process. A new allocation closes the old ones that it overlaps.
  uint64_t address;
} cic_origin;

// The shareable handle of a VMM chunk or of a pool.
typedef struct {
  // A `CIC_HANDLE_` constant: says which of the next two fields is used.
  int handle_type;
  // Open in this process. The key keeps a duplicate, which pins the exporter's memory.
  int fd;
  // A `CUmemFabricHandle`.
  uint8_t fabric[64];
} cic_handle;

// One chunk of a VMM range.
typedef struct {
  // Its size in bytes.
  uint64_t len;
  // From `cuMemExportToShareableHandle`.
  cic_handle handle;
} cic_chunk;

// A lease on a peer's memory: nothing unmaps the range until it ends. All zeros is no lease.
//
// It may be moved, also to another thread, but only one copy may be unmapped. Keep leases short:
// the exporter cannot have its memory back until they end.
typedef struct {
  // The device pointer to the start of the key's range.
  uint64_t ptr;
  // The length of the range in bytes.
  size_t len;
  // Private to the library.
  uintptr_t lease[4];
} cic_mapping;

// A range of this process's device memory. It may be empty.
typedef struct {
  // The device pointer to its start.
  uint64_t ptr;
  // Its length in bytes.
  size_t len;
} cic_range;

// A stream, and the device that it belongs to.
typedef struct {
  // A default stream is that of `device`.
  void *stream;
  // A CUDA ordinal.
  int device;
} cic_device_stream;

// How a share is made. All zeros say that the bytes are ready now, and that there is no note.
typedef struct {
  // Receivers wait for the work now queued on these; the sender does not.
  const cic_device_stream *streams;
  // Their number.
  size_t n_streams;
  // Bytes of the caller's own that travel with the share, such as names and shapes.
  const void *note;
  // Their number.
  size_t note_len;
  // As for `cic_registration_assume_caching_allocator`.
  bool assume_caching_allocator;
  // Like `CIC_REGISTER_READ_ONLY`, for all the ranges.
  bool read_only;
  // Like `CIC_REGISTER_CHECKED`, for the share's keys. Once the pages that it was made with have been
  // swapped, they give `CIC_ERROR_REVOKED`.
  bool checked;
} cic_share_options;

// What a share holds.
typedef struct {
  // The process that made it. All zeros if it has no memory.
  cic_peer_id sender;
  // The number of its ranges.
  size_t n_ranges;
  // The sender's note, which lives as long as the `cic_shared` does, and may be unaligned.
  const void *note;
  // Its length in bytes.
  size_t note_len;
} cic_shared_info;

// This process's shares that have not ended.
typedef struct {
  // How many there are.
  uint64_t live;
  // The bytes of their ranges.
  uint64_t bytes;
  // Their packed copies that nobody has opened. Each keeps its share alive.
  uint64_t unopened;
} cic_share_counts;

// One range of an opened share. All zeros if it is empty.
typedef struct {
  // The device pointer to its start.
  uint64_t ptr;
  // Its length in bytes.
  size_t len;
  // The GPU that it is mapped for.
  int device;
  // Whether the sender has shared it for reading only.
  bool read_only;
} cic_mapped_range;

// What the cache holds now, and what it has done so far.
typedef struct {
  // Entries, leased or idle. An entry is one registration, mapped for one device.
  uint64_t regions;
  // The bytes of the allocations under them, each counted once.
  uint64_t bytes;
  // The entries that have a lease.
  uint64_t leased_regions;
  // The bytes of the allocations under those.
  uint64_t leased_bytes;
  // Maps that found their entry.
  uint64_t hits;
  // Maps that had to make their entry, or failed to.
  uint64_t misses;
  // The misses that opened an allocation. The others shared one that was open.
  uint64_t opens;
  // Idle entries closed for a limit, for their age, to make room in the driver, or by `cic_trim`.
  uint64_t evictions;
  // Entries closed because their exporter revoked them, freed the memory or exited.
  uint64_t revocations;
  // The time that the opens took, in nanoseconds.
  uint64_t open_ns;
} cic_counts;

// The statistics of one exporter's memory of one kind.
typedef struct {
  // All zeros for bare handles, and for exporters with no entry left once there are many rows.
  cic_peer_id exporter;
  // A `CIC_KIND_`.
  int kind;
  // The statistics for that exporter and kind.
  cic_counts counts;
} cic_peer_counts;

// What `cic_release_peer` or `cic_trim` closed, and what it could not.
typedef struct {
  // The idle entries that are gone.
  uint64_t closed;
  // The entries that still have a lease.
  uint64_t leased_regions;
  // The bytes of the allocations under those.
  uint64_t leased_bytes;
} cic_released;

// One contiguous copy between local memory and the range of one key.
typedef struct {
  // A device pointer, or a pointer to pinned host memory.
  uint64_t local_ptr;
  // From the start of the key's range.
  uint64_t remote_offset;
  // In bytes. A block of 0 bytes is skipped.
  uint64_t len;
  // Which of the transfer's keys.
  uint32_t key_index;
} cic_block;

// Equal blocks at a fixed distance from each other.
typedef struct {
  // The first block.
  cic_block first;
  // How many there are.
  uint64_t count;
  // Bytes from the start of one block to the start of the next, here.
  uint64_t local_stride;
  // The same, in the key's range.
  uint64_t remote_stride;
} cic_strided;

// The local memory of one layer of a paged cache.
typedef struct {
  // Where its page 0 starts.
  uint64_t ptr;
  // Its length in bytes.
  uint64_t len;
} cic_layer;

// The same pages in each layer of a paged cache. Layer `i` goes with the transfer's key `i`.
typedef struct {
  // The bytes in a page, on both sides.
  uint64_t page_len;
  // The local side of each layer.
  const cic_layer *layers;
  // How many layers there are.
  size_t n_layers;
  // Page numbers within each local layer.
  const uint32_t *local;
  // For each of those, the page number within each key's range.
  const uint32_t *remote;
  // The length of `local` and of `remote`.
  size_t n_pages;
} cic_pages;

// The type of an array's elements: DLPack's `DLDataType`.
typedef struct {
  // The class of type, such as 2 for IEEE floating point.
  uint8_t code;
  // The bits in a lane.
  uint8_t bits;
  // The lanes in an element.
  uint16_t lanes;
} cic_dtype;

// How an array's elements lie in memory.
typedef struct {
  // The type of the elements.
  cic_dtype dtype;
  // The length of `shape` and of `strides`.
  size_t n_dims;
  // The size of each dimension.
  const int64_t *shape;
  // The step of each dimension, in bytes. NULL means C order.
  const int64_t *strides;
  // Whether transfers refuse to write the elements.
  bool readonly;
} cic_layout;

// One item of NumPy's basic indexing. Negative positions count from the end, and the ends of a
// slice are moved into the axis, so INT64_MAX and INT64_MIN stand for an open end.
typedef struct {
  // A `CIC_INDEX_`.
  int kind;
  // The position, or the first one of a slice.
  int64_t start;
  // The position before which a slice ends.
  int64_t stop;
  // The distance between a slice's positions, which is not 0.
  int64_t step;
} cic_subscript;

// An array in device memory or pinned host memory.
typedef struct {
  // The address of its first element.
  uint64_t first;
  // How its elements lie.
  cic_layout layout;
} cic_local_array;

// When a transfer starts, and how its end is reported. With all zeros, it starts after the
// default stream.
typedef struct {
  // Starts after the work now queued on this stream, or with `CIC_NO_STREAM`, at once.
  void *after_stream;
  // Unless NULL, also waits for the latest record of this event.
  const cic_ipc_event *after_event;
  // Unless NULL, sends the note there once the transfer has succeeded. If the mailbox has no room
  // for it, the post gives `CIC_ERROR_BUSY` and nothing is copied.
  const cic_notifier *notifier;
  // The bytes to send. The post copies them.
  const void *note;
  // Their number.
  size_t note_len;
  // Whether to report the end as `CIC_EVENT_TRANSFER_DONE`.
  bool report;
  // The tag of that event.
  uint64_t tag;
} cic_post;

// Blocks or flushes of a queue that have ended in the same way.
typedef struct {
  // Their tags, in order. Good until the next `cic_queue_poll` or `cic_queue_free`.
  const uint64_t *tags;
  // How many. 0 if nothing has ended.
  size_t n_tags;
  // Whose memory they concern.
  cic_peer_id exporter;
  // How they ended. After a failure `cic_last_error` has the cause.
  cic_status status;
} cic_done;

// A revocation, a peer's exit or the end of background work. Fields that do not apply are zero.
typedef struct {
  // A `CIC_EVENT_` constant. Skip any that you do not know.
  int what;
  // The device that a key was mapped for.
  int device;
  // How a transfer ended. After a failure, `cic_last_error` has the text.
  cic_status status;
  // The process, or the exporter of `key`.
  cic_peer_id peer;
  // The registration.
  cic_key_id key;
  // The tag of a transfer's post.
  uint64_t tag;
  // How many events were dropped.
  uint64_t lost;
} cic_event;

// A message from a notifier. Pass it, unchanged, to `cic_notification_free`.
typedef struct {
  // The process that sent it.
  cic_peer_id from;
  // What it sent.
  const uint8_t *bytes;
  // How many bytes that is.
  size_t len;
} cic_notification;

// Takes the report of a hang, and the process that is stuck: NULL for this one. Both are valid
// during the call, which runs on a library thread.
typedef void (*cic_hang_handler)(const char *report, const cic_peer_id *peer, void *data);

// The call succeeded.
#define CIC_OK 0

// The driver library is missing or too old.
#define CIC_ERROR_NO_DRIVER 1

// The driver finds no GPU.
#define CIC_ERROR_NO_DEVICE 2

// A driver call failed for a reason that has no class of its own.
#define CIC_ERROR_DRIVER 3

// The GPU has no memory left, even with every idle mapping closed.
#define CIC_ERROR_OUT_OF_MEMORY 4

// The library or the driver has shut down.
#define CIC_ERROR_SHUT_DOWN 5

// The caller is a forked child.
#define CIC_ERROR_FORKED 6

// A setting is malformed, or came too late.
#define CIC_ERROR_INVALID_SETTING 7

// An argument is wrong, or NULL.
#define CIC_ERROR_INVALID_ARGUMENT 8

// A range does not fit in its allocation or key, or the room given for a result is short.
#define CIC_ERROR_OUT_OF_RANGE 9

// A block of a transfer is wrong.
#define CIC_ERROR_INVALID_BLOCK 10

// CUDA cannot share this memory.
#define CIC_ERROR_NOT_SHAREABLE 11

// This GPU, driver or container set-up lacks what the call needs.
#define CIC_ERROR_UNSUPPORTED 12

// The bytes are not a key that this build can read.
#define CIC_ERROR_INVALID_KEY 13

// The exporter took the memory back, or closed the mailbox.
#define CIC_ERROR_REVOKED 14

// The peer has exited.
#define CIC_ERROR_PEER_GONE 15

// The peer is on another node or in another network namespace.
#define CIC_ERROR_UNREACHABLE 16

// The peer does not accept this user or this key.
#define CIC_ERROR_DENIED 17

// The peer met an error while it served the request.
#define CIC_ERROR_PEER_FAILED 18

// The two GPUs cannot reach each other.
#define CIC_ERROR_NO_PEER_ACCESS 19

// The new mapping overlaps freed memory that this process still leases.
#define CIC_ERROR_STALE_OVERLAP 20

// The deadline passed. The call may be repeated.
#define CIC_ERROR_TIMEOUT 21

// A portable key was made, so revocation cannot tell whether its importers are done.
#define CIC_ERROR_UNVERIFIED 22

// The watchdog found this process or the peer stuck.
#define CIC_ERROR_HUNG 23

// Not now: a transfer is in flight, a queue is full, or a mapping is being made.
#define CIC_ERROR_BUSY 24

// A documented limit was passed.
#define CIC_ERROR_LIMIT 25

// A system call failed.
#define CIC_ERROR_OS 26

// A bug in this library.
#define CIC_ERROR_INTERNAL 27

// There are no pages behind the key, or behind local memory, for now. Try again after waking.
#define CIC_ERROR_SUSPENDED 28

// A write through a read-only key.
#define CIC_ERROR_READ_ONLY 29

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The name of a status, such as "CIC_ERROR_REVOKED", as a static string. Never NULL.
const char *cic_status_name(cic_status status);

// This thread's last failure, in full: its cause and, where there is one, its cure. Empty if there
// has been none. The text is valid until the thread's next failure or its end.
const char *cic_last_error(void);

// The `CUresult` behind this thread's last failure, if that was `CIC_ERROR_DRIVER` or
// `CIC_ERROR_OUT_OF_MEMORY`; otherwise 0.
int cic_last_driver_code(void);

// The library's version, such as "0.2.0", as a static string.
const char *cic_version(void);

// The default settings, changed by each `CUDA_IPC_CACHE_<NAME>` variable in the environment.
cic_status cic_config_new(cic_config **out);

// Changes one setting from text, as people type it: `cic_config_set(config, "max_bytes", "2 GiB")`.
// No other thread may use `config` meanwhile.
cic_status cic_config_set(cic_config *config, const char *name, const char *value);

// Frees settings. `cic_init` keeps its own copy.
void cic_config_free(cic_config *config);

// Initialises the library, or gives `CIC_ERROR_INVALID_SETTING` if that has been done. After any
// other failure it may be called again.
//
// With a NULL `config` it does what any first call does: it reads the environment, and gives
// `CIC_OK` if the library is running already.
cic_status cic_init(const cic_config *config);

// Whether the library has been initialised, and can still be used. Initialises nothing.
bool cic_is_initialized(void);

// The PEER_TIMEOUT that the library runs with, as a `timeout_ms`.
cic_status cic_peer_timeout(uint32_t *out);

// The GPU that holds `ptr`, or -1 if that is not device memory. Creates no context.
cic_status cic_device_of(uint64_t ptr, int *out);

// The GPU of the calling thread's context, as `cudaSetDevice` left it, or -1 if there is none.
cic_status cic_current_device(int *out);

// The id by which peers know this process.
cic_status cic_own_id(cic_peer_id *out);

// Describes the driver. Creates no context.
cic_status cic_driver_describe(cic_driver_info *out);

// Describes one GPU. Creates no context.
cic_status cic_device_describe(int device, cic_device_info *out);

// Tells the library that the host has reset `device`, which a hit cannot see. Its mappings are
// opened again on next use. Leases from before the reset are of no use, but may be ended.
cic_status cic_forget_device(int device);

// Revokes every registration, closes every idle mapping, and gives copies in flight up to
// EXIT_TIMEOUT to finish. Exit does the same, so the call is optional.
//
// It is final for the whole process: calls that would begin new work then give
// `CIC_ERROR_SHUT_DOWN`. Leases stay valid until they end. It may be repeated.
cic_status cic_shutdown(void);

// Sends the lines that pass the LOG setting to `callback`, or with NULL, to standard error again.
//
// After `CIC_OK` the old callback will never run again, so its code may be unloaded. If that takes
// over a second, the new one is in place but the status is `CIC_ERROR_TIMEOUT`. At exit, lines go
// to standard error, since what the callback uses may have been destroyed.
cic_status cic_set_log_callback(cic_log_callback callback, void *data);

// Adds a line at a `CIC_LOG_` level to the library's log: for plugins, whose callers get only a
// status. Control characters become spaces. It works even if initialisation has failed.
cic_status cic_log(int level, const char *message);

// Registers `len` bytes at the device pointer `ptr`: any part of a legacy or pool allocation, or
// any range of VMM chunks. Keep the memory allocated until each registration of it is revoked.
cic_status cic_register(uint64_t ptr, size_t len, cic_registration **out);

// Like `cic_register`, with any `CIC_REGISTER_` flags.
cic_status cic_register_with(uint64_t ptr, size_t len, uint32_t flags, cic_registration **out);

// Writes the registration's key to `buf`, like `cic_key_pack`. Sets `*len` even if `cap` is short.
cic_status cic_registration_pack(const cic_registration *r, void *buf, size_t cap, size_t *len);

// The registration's key, which lives as long as it does and must not be freed. NULL for NULL.
const cic_key *cic_registration_key(const cic_registration *r);

// A new key that holds its handles, and so reaches other nodes over NVLink fabric. The memory must
// have the fabric handle type, or be legacy memory, whose key is good on this node only.
//
// Nobody can take such a key back: from now on `cic_revoke` ends with `CIC_ERROR_UNVERIFIED`.
// Keep the memory allocated until you know by your own means that no holder of the key uses it.
cic_status cic_registration_portable_key(const cic_registration *r, cic_key **out);

// Calls `release(data)` once the registration has been freed and no importer has it mapped: the
// right time to free the memory. No other thread may use `r` during this call.
cic_status cic_registration_keep_alive(cic_registration *r,
                                       cic_release_callback release,
                                       void *data);

// Refuses new mappings, tells every importer, and waits for them to let go. Once each registration of
// an allocation has given `CIC_OK`, it may be freed.
//
// After `CIC_ERROR_TIMEOUT` the call may be repeated, and `CIC_EVENT_REVOKE_DONE` reports the end.
cic_status cic_revoke(cic_registration *r,
                      uint32_t timeout_ms);

// Revokes many registrations in one round, under one timeout. After `CIC_ERROR_TIMEOUT`,
// `cic_last_error` says which are still in use.
cic_status cic_revoke_all(cic_registration *const *registrations, size_t n, uint32_t timeout_ms);

// Revokes and frees a registration. It waits up to PEER_TIMEOUT for the importers, unless
// `cic_revoke` has already timed out. Calls in a row share one such wait.
void cic_registration_free(cic_registration *r);

// Says that the memory goes back to an allocator which keeps its allocations, so that
// `cic_registration_close` may let mappings stay even if it is a whole legacy allocation.
cic_status cic_registration_assume_caching_allocator(cic_registration *r);

// Ends and frees a registration like `cic_registration_free`, but lets importers keep the allocation
// mapped for about a second, so that its next registration costs them no open and no round trip.
//
// Mappings stay for VMM memory and for a part of a larger legacy allocation. `cic_reclaim` closes
// them; call it before the allocator frees. The registration is freed whatever the status.
cic_status cic_registration_close(cic_registration *r);

// Has importers close every mapping of this process's memory that no live registration or share
// needs, and waits for that. After `CIC_OK` the allocator's cache may be emptied.
cic_status cic_reclaim(uint32_t timeout_ms);

// Like `cic_reclaim`, for the allocations that overlap `len` bytes at `ptr`.
cic_status cic_reclaim_range(uint64_t ptr, size_t len, uint32_t timeout_ms);

// A new key for `len` bytes at `ptr`, for hosts that cannot tell when their allocator frees.
//
// The library keeps one registration for each allocation, and revokes it once the memory is found
// freed, or in `cic_reclaim`.
//
// The key admits its holder to all of that allocation. The caller's own protocol must keep
// peers from using the range after it has been freed.
cic_status cic_key_for(uint64_t ptr, size_t len, cic_key **out);

// Revokes every registration whose memory has been freed, and gives their number. The library does
// this by itself for memory that peers map; call it to have them let go at once.
cic_status cic_collect(size_t *out);

// Has every importer let go of the pages, and keeps the key. It waits for leases as `cic_revoke` does,
// and may be repeated after `CIC_ERROR_TIMEOUT`.
//
// Once all the registrations of some chunks are suspended or revoked, unmapping those frees them. Until
// `cic_resume`, the key gives `CIC_ERROR_SUSPENDED`.
cic_status cic_suspend(cic_registration *r,
                       uint32_t timeout_ms);

// Suspends many registrations in one round, under one timeout.
cic_status cic_suspend_all(cic_registration *const *registrations, size_t n, uint32_t timeout_ms);

// Serves the pages that are behind the range now. Importers of VMM memory get them at the address that
// they had before. If the range has a hole and is not elastic, the call fails and the key stays suspended.
cic_status cic_resume(cic_registration *r);

// Resumes many registrations, or none of them. It waits only for importers that still have old pages.
cic_status cic_resume_all(cic_registration *const *registrations,
                          size_t n,
                          uint32_t timeout_ms);

// Says that the VMM chunks under `len` bytes at `offset` have just been swapped, mapped or unmapped.
// After `CIC_OK`, every importer has the new pages at its old address, under its leases too.
//
// No peer may be using the changed chunks meanwhile; the others stay in use. The call waits up to
// PEER_TIMEOUT, and may be repeated.
cic_status cic_refresh(cic_registration *r,
                       size_t offset,
                       size_t len);

// Announces many swaps, under one timeout.
cic_status cic_refresh_all(const cic_swap *swaps, size_t n, uint32_t timeout_ms);

// Allocates and registers `len` bytes of a `CIC_KIND_`. The bytes start undefined.
//
// A buffer takes GPU memory in steps of 2 MiB, so 700 of 8 KiB take 1,400 MiB. For many small
// arrays, make one buffer, and cut its key with `cic_key_slice(key, i * 8192, 8192, &part)`.
cic_status cic_buffer_new(int kind, int device, size_t len, cic_buffer **out);

// The buffer's device pointer. 0 for NULL.
uint64_t cic_buffer_ptr(const cic_buffer *buffer);

// The buffer's registration, for packing and revoking. It lives as long as the buffer does: do not
// free it, or pass it to `cic_registration_keep_alive`. NULL for NULL.
cic_registration *cic_buffer_registration(const cic_buffer *buffer);

// Copies `len` bytes at `offset` to host memory, and returns when that is done. The copy does not
// wait for work on any stream.
cic_status cic_buffer_read(const cic_buffer *buffer, size_t offset, void *buf, size_t len);

// Copies from host memory to `offset`, like `cic_buffer_read`.
cic_status cic_buffer_write(const cic_buffer *buffer, size_t offset, const void *bytes, size_t len);

// Revokes the buffer, and frees its memory once every importer has let go, in the background if
// need be. This process's own GPU work on it must be done.
void cic_buffer_free(cic_buffer *buffer);

// Like `cic_buffer_free`, once the work now queued on `stream` is done. Does not wait for that. If
// the stream is capturing a graph, the buffer lasts until exit, and a warning says so.
void cic_buffer_free_after(cic_buffer *buffer, void *stream);

// Parses a packed key of exactly `len` bytes. Any other bytes give `CIC_ERROR_INVALID_KEY`.
cic_status cic_key_unpack(const void *bytes, size_t len, cic_key **out);

// Writes the key to `buf` as bytes for any channel, and their number to `*len`. A short `cap` gives
// `CIC_ERROR_OUT_OF_RANGE` and still sets `*len`, so a NULL `buf` with a `cap` of 0 asks the size.
cic_status cic_key_pack(const cic_key *key, void *buf, size_t cap, size_t *len);

// A new key for `len` bytes at `offset` within `key`. It shares that key's registration, entry and
// secret: a slice narrows the range, but does not confine its holder.
cic_status cic_key_slice(const cic_key *key, size_t offset, size_t len, cic_key **out);

// Gives a key's exporter, id, range and kind.
cic_status cic_key_describe(const cic_key *key, cic_key_info *out);

// Frees a key. Its mappings and transfers live on, and its entry stays cached.
void cic_key_free(cic_key *key);

// A key for a whole allocation of `len` bytes, from its 64-byte `CUipcMemHandle`. The exporter need
// not use this library.
//
// Nobody can revoke such a key. With an `origin`, its mapping stays cached until it has been idle
// for UNWATCHED_IDLE, a newer allocation overlaps it, or `cic_release_peer` is called. Handle bytes
// repeat, so with a NULL `origin` the mapping closes with its last lease.
cic_status cic_key_from_legacy(const void *handle,
                               size_t len,
                               const cic_origin *origin,
                               cic_key **out);

// Like `cic_key_from_legacy`, for VMM chunks in address order.
cic_status cic_key_from_vmm(const cic_chunk *chunks,
                            size_t n_chunks,
                            const cic_origin *origin,
                            cic_key **out);

// Like `cic_key_from_legacy`, for a pool and the 64-byte `CUmemPoolPtrExportData` of a pointer.
cic_status cic_key_from_pool(const cic_handle *pool,
                             const void *pointer,
                             size_t len,
                             const cic_origin *origin,
                             cic_key **out);

// Leases the key's range, mapped for `device`. The lease outlives the key.
//
// A hit makes no driver call, system call or allocation, and takes no lock. A miss asks the
// exporter, and waits up to PEER_TIMEOUT for each answer. So does each call with a checked key.
cic_status cic_map(const cic_key *key, int device, cic_mapping *out);

// `cic_key_unpack`, `cic_map` and `cic_key_free` in one, with no allocation: for keys that come
// with each message.
cic_status cic_map_packed(const void *bytes, size_t len, int device, cic_mapping *out);

// Like `cic_map`, but never blocks. A miss, or a checked key, starts the work in the background and
// gives `CIC_ERROR_BUSY`; after `CIC_EVENT_MAP_DONE`, the same call gives the mapping or the error.
cic_status cic_try_map(const cic_key *key, int device, cic_mapping *out);

// Whether `device` can reach memory such as the key's, for choosing a transport. The driver knows at
// once if this process sees the exporter's GPU. Otherwise the first such key is mapped and the answer
// kept; until then the call gives `CIC_ERROR_TIMEOUT`. It does not say that this key is live.
cic_status cic_check_reach(const cic_key *key,
                           int device,
                           uint32_t timeout_ms);

// Maps many keys ahead of their first use, with the round trips overlapped. It tries them all, and
// then gives the first error.
cic_status cic_prefetch(const cic_key *const *keys, size_t n_keys, int device);

// Ends a lease and zeroes `*mapping`; the GPU must be done with the range. The entry stays cached.
// Does nothing with NULL, or with a mapping that is zeroed, failed or already unmapped.
void cic_unmap(cic_mapping *mapping);

// Like `cic_unmap`, but the lease lasts until the work now queued on `stream` is done. Does not
// wait for that. After a failure, as with a stream that is capturing, the caller keeps the lease.
cic_status cic_unmap_after(cic_mapping *mapping, void *stream);

// Gives `CIC_ERROR_REVOKED`, `CIC_ERROR_SUSPENDED` or `CIC_ERROR_PEER_GONE` once the exporter wants the
// memory back or has died. The pointer stays mapped all the same.
cic_status cic_mapping_check(const cic_mapping *mapping);

// Makes `len` bytes at `offset` show the pages that the exporter has now, or gives `CIC_ERROR_SUSPENDED`
// if it has none there. It is for a lease that outlasts a swap, and is used by its pointer.
//
// Old pages go only once the work now queued on the device is done. Queue no more on them meanwhile.
cic_status cic_mapping_check_pages(const cic_mapping *mapping,
                                   size_t offset,
                                   size_t len,
                                   uint32_t timeout_ms);

// Whether `cic_mapping_check_pages` may have to wait. If not, it is free.
cic_status cic_mapping_needs_check(const cic_mapping *mapping, bool *out);

// Whether the mapping's key is read-only.
cic_status cic_mapping_is_read_only(const cic_mapping *mapping, bool *out);

// The id by which events name the mapping's key.
cic_status cic_mapping_key_id(const cic_mapping *mapping, cic_key_id *out);

// Copies `len` bytes at `offset` to host memory, and returns when that is done. The copy does not
// wait for work on any stream.
cic_status cic_mapping_read(const cic_mapping *mapping, size_t offset, void *buf, size_t len);

// Copies from host memory to `offset`, like `cic_mapping_read`.
cic_status cic_mapping_write(const cic_mapping *mapping,
                             size_t offset,
                             const void *bytes,
                             size_t len);

// Hands ranges over to other processes, with no acknowledgement to write. They may overlap, lie on
// several GPUs, or be memory that this process has mapped. It never waits for a peer or the GPU.
//
// Keep the memory until `release(data)` is called: when the result has been freed, each packed copy
// has been opened, freed or cancelled, and each receiver has let go or died. After a failure it is
// not called. `options` may be NULL, and so may `release` for memory that lasts until exit.
cic_status cic_share(const cic_range *ranges,
                     size_t n_ranges,
                     const cic_share_options *options,
                     cic_release_callback release,
                     void *data,
                     cic_shared **out);

// Writes a new copy of the share to `buf`, for any channel, and its length to `*len`. The bytes are
// a secret, and keep the memory alive until their first opening: pack once for each receiver. A
// receiver may pass a share on in this way.
//
// A short `cap` gives `CIC_ERROR_OUT_OF_RANGE`, still sets `*len`, and makes no copy.
cic_status cic_shared_pack(const cic_shared *shared, void *buf, size_t cap, size_t *len);

// Parses a packed share of exactly `len` bytes. Any other bytes give `CIC_ERROR_INVALID_KEY`. It
// contacts nobody, and needs no GPU.
cic_status cic_shared_unpack(const void *bytes, size_t len, cic_shared **out);

// Gives a share's sender, its number of ranges and its note.
cic_status cic_shared_describe(const cic_shared *shared, cic_shared_info *out);

// Writes a new key for each range to `buf`, or NULL for an empty range, and their number to `*len`.
// Free each with `cic_key_free`. It waits like `cic_shared_open`, and counts as an opening.
//
// The share then lasts as long as `shared` does. When it ends, the keys are revoked. A short `cap`
// gives `CIC_ERROR_OUT_OF_RANGE` and still sets `*len`.
cic_status cic_shared_keys(const cic_shared *shared,
                           uint32_t timeout_ms,
                           cic_key **buf,
                           size_t cap,
                           size_t *len);

// Gives up on unopened copies: on all of them in the sender, and on its own in a receiver. They can
// still be opened for as long as something else keeps the share.
cic_status cic_shared_cancel(const cic_shared *shared);

// Frees a share. The sender's packed copies, and what a receiver has opened, live on. A receiver
// that has not opened its copy gives it up.
void cic_shared_free(cic_shared *shared);

// Cancels the packed copies of this process's shares that have stayed unopened for at least
// `age_ms`, and gives their number. `out` may be NULL.
cic_status cic_cancel_unopened(uint32_t age_ms, size_t *out);

// Counts this process's shares.
cic_status cic_share_stats(cic_share_counts *out);

// Maps a share's ranges, and waits until the work that the sender had queued on them is done. The
// result keeps the sender's memory alive, and outlives `shared`.
//
// Once the allocations are open, this takes no round trip. It may be repeated, also after
// `CIC_ERROR_TIMEOUT`, while the share lives; after that it gives `CIC_ERROR_REVOKED`.
cic_status cic_shared_open(const cic_shared *shared,
                           int device,
                           uint32_t timeout_ms,
                           cic_opened **out);

// The number of ranges. 0 for NULL.
size_t cic_opened_count(const cic_opened *opened);

// The range at this position of the sender's list.
cic_status cic_opened_range(const cic_opened *opened, size_t index, cic_mapped_range *out);

// Fails like `cic_mapping_check` once the sender has died, or has found the memory freed.
cic_status cic_opened_check(const cic_opened *opened);

// Lets go of the sender's memory; the GPU must be done with it. Does not wait.
void cic_opened_free(cic_opened *opened);

// Like `cic_opened_free`, once the work now queued on `stream` is done. A default stream is that of
// the first range's device. If the stream is capturing a graph, the share lasts until exit, and a
// warning says so.
void cic_opened_free_after(cic_opened *opened, void *stream);

// Like `cic_opened_free`, once all the work now queued in its devices' primary contexts is done: for
// pointers that went to code whose streams are unknown. This fails a graph capture that is under way
// on a non-blocking stream, unless `cic_protect_capture` has been told of it.
void cic_opened_free_after_all_work(cic_opened *opened);

// If `stream` is capturing a graph on `device`, keeps `cic_opened_free_after_all_work`, on any
// thread, from failing that capture. Call it once the capture has begun.
cic_status cic_protect_capture(void *stream, int device);

// A set with no keys and no devices. Each key is mapped in the background for each device, so no
// call waits for a peer. A key that cannot be mapped is left for its first use to report.
//
// The set holds no lease: eviction, revocation and an exporter's death close mappings as usual.
cic_status cic_working_set_new(cic_working_set **out);

// Starts to map every key for `device`, now and as keys are added. No other GPU is touched.
cic_status cic_working_set_add_device(const cic_working_set *set, int device);

// Starts to map a copy of `key`. It stays until it has been removed as often as it was added.
cic_status cic_working_set_add(const cic_working_set *set, const cic_key *key);

// Undoes one `cic_working_set_add`, if there was one. Once no set has the key, its mappings close
// in the background, the leased ones with their last lease.
cic_status cic_working_set_remove(const cic_working_set *set, const cic_key *key);

// Removes every key, and frees the set.
void cic_working_set_free(cic_working_set *set);

// The statistics over all peers. Takes time in proportion to the entries, and holds up no hit.
cic_status cic_stats(cic_counts *out);

// Writes the statistics by exporter and kind to `buf`, and the number of rows to `*len`. A short
// `cap` gives `CIC_ERROR_OUT_OF_RANGE` and still sets `*len`.
cic_status cic_peer_stats(cic_peer_counts *buf, size_t cap, size_t *len);

// Closes one exporter's idle mappings now, and its leased ones with their last lease. Its keys stay
// good. `out` may be NULL.
cic_status cic_release_peer(const cic_peer_id *peer, cic_released *out);

// Closes every idle mapping. `out` may be NULL.
cic_status cic_trim(cic_released *out);

// Checks each block on both sides, maps the keys that they use, and merges neighbours. An error
// names the block. `device` does the copying. The keys and blocks may be freed on return.
//
// Local memory must stay allocated whenever the transfer is in flight. While idle, a transfer holds
// no lease. Where destinations overlap, the last block wins; one that overlaps a source is refused.
cic_status cic_transfer_prepare(int op,
                                int device,
                                const cic_key *const *keys,
                                size_t n_keys,
                                const cic_block *blocks,
                                size_t n_blocks,
                                cic_transfer **out);

// Like `cic_transfer_prepare`, for runs of equal blocks.
cic_status cic_transfer_prepare_strided(int op,
                                        int device,
                                        const cic_key *const *keys,
                                        size_t n_keys,
                                        const cic_strided *runs,
                                        size_t n_runs,
                                        cic_transfer **out);

// Like `cic_transfer_prepare`, for the pages of a paged cache.
cic_status cic_transfer_prepare_pages(int op,
                                      int device,
                                      const cic_key *const *keys,
                                      size_t n_keys,
                                      const cic_pages *pages,
                                      cic_transfer **out);

// Chooses the `CIC_METHOD_` of later posts. `out`, which may be NULL, gets the one that they will
// use: the batch call if the kernel does not load, or cannot reach the local memory. No other
// thread may use `t` meanwhile.
cic_status cic_transfer_set_method(cic_transfer *t, int method, int *out);

// Calls `release(data)` once the transfer has been freed and the GPU has done its later posts: the
// right time to free the local memory. No other thread may use `t` during this call.
cic_status cic_transfer_keep_alive(cic_transfer *t, cic_release_callback release, void *data);

// Frees a transfer without waiting. A post in flight goes on, and holds its leases to the end.
void cic_transfer_free(cic_transfer *t);

// Gives the type that NumPy or PyTorch call `name`, such as "bfloat16".
cic_status cic_dtype_named(const char *name, cic_dtype *out);

// A new key for the array whose lowest byte is the first of `key`'s range, and that fits in it.
cic_status cic_array_key_new(const cic_key *key, const cic_layout *layout, cic_array_key **out);

// Parses a packed array key, or the bytes of Python's `RemoteKey`. A packed `cic_key` gives an array
// of plain bytes.
cic_status cic_array_key_unpack(const void *bytes,
                                size_t len,
                                cic_array_key **out);

// Like `cic_key_pack`. It needs 15 bytes more, and 16 for each dimension.
cic_status cic_array_key_pack(const cic_array_key *key, void *buf, size_t cap, size_t *len);

// Gives the layout. Its shape and strides belong to `key`.
cic_status cic_array_key_layout(const cic_array_key *key, cic_layout *out);

// A new key for the range from the array's lowest byte to its highest, as `cic_map` takes.
cic_status cic_array_key_range(const cic_array_key *key, cic_key **out);

// A new key for the part that `n` subscripts select. It shares `key`'s mapping and its secret.
cic_status cic_array_key_index(const cic_array_key *key,
                               const cic_subscript *subscripts,
                               size_t n,
                               cic_array_key **out);

// A new key for the same elements, whose axis `i` is the axis `axes[i]` of `key`.
cic_status cic_array_key_permute(const cic_array_key *key,
                                 const int64_t *axes,
                                 size_t n,
                                 cic_array_key **out);

// Frees an array key. Its transfers live on.
void cic_array_key_free(cic_array_key *key);

// Like `cic_transfer_prepare`, for `n` pairs of a key and a local array. Each element is put in its
// place whatever the strides. The two have one dtype and shape, unless one is a contiguous vector of
// uint8, which stands for the other's elements in C order.
cic_status cic_transfer_prepare_arrays(int op,
                                       int device,
                                       const cic_array_key *const *keys,
                                       const cic_local_array *locals,
                                       size_t n,
                                       cic_transfer **out);

// Like `cic_transfer_prepare_arrays`, with each key paired to the local array of its name. A name
// that only one side has is an error.
cic_status cic_transfer_prepare_named(int op,
                                      int device,
                                      const char *const *key_names,
                                      const cic_array_key *const *keys,
                                      size_t n_keys,
                                      const char *const *local_names,
                                      const cic_local_array *locals,
                                      size_t n_locals,
                                      cic_transfer **out);

// Checks the layers of a local paged cache once, for any number of transfers on `device`. They must
// stay allocated while the result is in use.
//
// Page numbers are indices along `axis`. If the two sides may have unlike block sizes, `token_axis`
// is that of the tokens in a page, and otherwise CIC_NO_AXIS.
cic_status cic_local_pages_new(int device,
                               const cic_local_array *locals,
                               size_t n_layers,
                               int axis,
                               int token_axis,
                               cic_local_pages **out);

// Frees the checked layers. Their transfers live on.
void cic_local_pages_free(cic_local_pages *local);

// Like `cic_transfer_prepare_arrays`, for the listed pages of each layer. Key `i` goes with layer
// `i`, and has its shape but for the axes that were named. With a token axis, the tokens of the
// listed pages are copied in order, and one side's last page may be partial.
cic_status cic_transfer_prepare_array_pages(int op,
                                            const cic_array_key *const *keys,
                                            size_t n_keys,
                                            const cic_local_pages *local,
                                            const uint32_t *local_pages,
                                            size_t n_local_pages,
                                            const uint32_t *remote_pages,
                                            size_t n_remote_pages,
                                            cic_transfer **out);

// Leases the keys anew and queues the copies, after the work now on `after_stream`, which they do
// not hold up. `CIC_NO_STREAM` starts them at once. Gives `CIC_ERROR_BUSY` until the last post is
// over. If the driver fails midway, some copies may run; a wait gives the error once they are over.
cic_status cic_transfer_post(cic_transfer *t, void *after_stream);

// Like `cic_transfer_post`, with options.
cic_status cic_transfer_post_with(cic_transfer *t, const cic_post *options);

// Like `cic_transfer_post_with`, with a limit on the wait for exporters, which check their pages or map
// an evicted key again. After `CIC_ERROR_TIMEOUT` nothing has been copied.
cic_status cic_transfer_post_within(cic_transfer *t,
                                    const cic_post *options,
                                    uint32_t timeout_ms);

// Whether a post first asks an exporter about its pages, as it does for a checked key.
cic_status cic_transfer_is_checked(const cic_transfer *t, bool *out);

// Waits for the last post, and gives its outcome; a timeout of 0 polls. After `CIC_ERROR_TIMEOUT` it
// is still in flight, and may be waited for again.
cic_status cic_transfer_wait(cic_transfer *t,
                             uint32_t timeout_ms);

// Says whether the last post is over, or gives its error if it failed. The cheapest way to poll.
cic_status cic_transfer_is_done(const cic_transfer *t, bool *out);

// Makes work queued on `stream` from now on wait for the last post. The host does not wait.
cic_status cic_transfer_hold_back(const cic_transfer *t, void *stream);

// Copies the key's whole range to `local_ptr`, as a transfer of one block would, and waits for that.
// The timeout covers the map too. After `CIC_ERROR_TIMEOUT` or `CIC_ERROR_HUNG` the copy may still
// run, so keep the local memory.
cic_status cic_read(const cic_key *key,
                    int device,
                    uint64_t local_ptr,
                    void *after_stream,
                    uint32_t timeout_ms);

// Copies from `local_ptr` to the key's whole range, like `cic_read`.
cic_status cic_write(const cic_key *key,
                     int device,
                     uint64_t local_ptr,
                     void *after_stream,
                     uint32_t timeout_ms);

// A queue that gathers blocks into few driver calls. None of its calls waits for a peer or the GPU,
// and only one thread at a time may make them.
//
// Each exporter's blocks run and complete in order, so a later one sees or overwrites the bytes of
// an earlier one. Exporters do not wait for each other, and no block waits for a stream. A key that
// cannot be mapped fails only its own blocks.
cic_status cic_queue_new(cic_queue **out);

// Appends a `CIC_READ` or `CIC_WRITE` by `device`. Unless this fails, `cic_queue_poll` reports `tag`
// once; until then the local range, which is not checked, must stay allocated. The key may be freed
// on return. The copy starts at the latest with this thread's next poll, flush, submit or arm.
cic_status cic_queue_push(cic_queue *q,
                          int op,
                          int device,
                          uint64_t local_ptr,
                          const cic_key *key,
                          uint64_t remote_offset,
                          uint64_t len,
                          uint64_t tag);

// Starts the exporter's blocks, and has `tag` reported after them: as failed, if one of them has
// failed since the last flush. Among threads that each push and flush, the one that pushed it gets the
// failure too. With neither a failure nor work outstanding, `out` is true and nothing is reported.
cic_status cic_queue_flush(cic_queue *q,
                           const cic_peer_id *exporter,
                           uint64_t tag,
                           bool *out);

// Makes all later blocks wait for all earlier ones, whatever their exporters.
cic_status cic_queue_fence(cic_queue *q);

// Starts every block that can start, whichever thread pushed it.
cic_status cic_queue_submit(cic_queue *q);

// Whether any tag of this exporter, or with NULL of any, is unreported or came with the last poll.
cic_status cic_queue_is_busy(const cic_queue *q, const cic_peer_id *exporter, bool *out);

// Starts what can start, and reports some of what has ended. Call it until `n_tags` is 0. Any other
// call on the queue may be made while going through the tags.
cic_status cic_queue_poll(cic_queue *q, cic_done *out);

// Prepares to sleep on the queue's fd, which becomes readable when a poll has more to do for the
// blocks pushed so far. `out` is false if it has already, and then the caller must not sleep.
cic_status cic_queue_arm(cic_queue *q, bool *out);

// The queue's fd, for `poll` or `epoll`. Never read from it or close it.
cic_status cic_queue_fd(const cic_queue *q, int *out);

// Discards the blocks that have not started. The others run to their end, under their leases.
void cic_queue_free(cic_queue *q);

// An fd that is readable while the process's queue holds an event. Poll it; never read or close it.
// Events are kept from the first call of this or of `cic_events_next` on.
cic_status cic_events_fd(int *out);

// Takes the oldest event, or gives `CIC_ERROR_TIMEOUT` if none comes in time.
cic_status cic_events_next(uint32_t timeout_ms, cic_event *out);

// Creates an IPC event on `device`. Keep it for as long as other processes use it.
//
// A wait binds to the latest record, and an event that was never recorded counts as done. So record
// first, then tell the other process, and let it wait only then.
cic_status cic_ipc_event_new(int device, cic_ipc_event **out);

// Writes the event's 64-byte `CUipcEventHandle` to `buf`, like `cic_key_pack`.
cic_status cic_ipc_event_pack(const cic_ipc_event *event, void *buf, size_t cap, size_t *len);

// Opens a packed event for use with `device`. Both processes need the same /dev/shm.
cic_status cic_ipc_event_open(const void *bytes, size_t len, int device, cic_ipc_event **out);

// Makes the event stand for the work now queued on `stream`, a stream of the event's device.
cic_status cic_ipc_event_record(const cic_ipc_event *event, void *stream);

// Makes work queued on `stream` from now on wait for the latest record. If the process that
// recorded it dies, that wait may never end.
cic_status cic_ipc_event_hold_back(const cic_ipc_event *event, void *stream);

// Says whether the work of the latest record is done.
cic_status cic_ipc_event_is_done(const cic_ipc_event *event, bool *out);

// Frees an IPC event.
void cic_ipc_event_free(cic_ipc_event *event);

// Opens a mailbox with an address and a secret of its own. When the host falls behind, senders are
// held back; nothing is dropped until the mailbox is freed.
cic_status cic_mailbox_new(cic_mailbox **out);

// Writes the mailbox's address to `buf`, like `cic_key_pack`. Whoever holds it may send there.
cic_status cic_mailbox_pack(const cic_mailbox *mailbox, void *buf, size_t cap, size_t *len);

// An fd that is readable while a notification is waiting. Poll it; never read or close it.
cic_status cic_mailbox_fd(const cic_mailbox *mailbox, int *out);

// Takes the oldest notification, or gives `CIC_ERROR_TIMEOUT` if none comes in time.
cic_status cic_mailbox_receive(const cic_mailbox *mailbox,
                               uint32_t timeout_ms,
                               cic_notification *out);

// Frees the bytes of a notification, and zeroes it. Does nothing with one that is zeroed.
void cic_notification_free(cic_notification *notification);

// Closes and frees a mailbox. Its senders then get `CIC_ERROR_REVOKED`.
void cic_mailbox_free(cic_mailbox *mailbox);

// Gives the process that owns the mailbox at a packed address. Initialises nothing.
cic_status cic_address_peer(const void *address, size_t len, cic_peer_id *out);

// Connects to the mailbox at a packed address, which takes one round trip.
cic_status cic_notifier_connect(const void *address, size_t len, cic_notifier **out);

// Sends a message. After `CIC_OK` it arrives whatever becomes of this process, unless its receiver
// dies or frees the mailbox first. With 1,024 unread, it waits for room, and after the timeout gives
// `CIC_ERROR_BUSY`.
cic_status cic_notifier_send(const cic_notifier *notifier,
                             const void *bytes,
                             size_t len,
                             uint32_t timeout_ms);

// Frees a notifier. The notes of transfers in flight are still sent.
void cic_notifier_free(cic_notifier *notifier);

// Sets the function to call when an operation here or in a connected peer is older than HANG_HARD.
// An MPI program calls `MPI_Abort` there. With HANG_ACTION=exit it has 0.4 s before the process ends.
//
// NULL removes it. As with `cic_set_log_callback`, the call waits for the old handler to return,
// and none is called at exit.
cic_status cic_set_hang_handler(cic_hang_handler handler,
                                void *data);

// Starts to watch one of the host's loops. It counts as stuck when the time since its last checkpoint
// passes HANG_SOFT and HANG_HARD. Reports call the loop `name`.
cic_status cic_progress_new(const char *name,
                            cic_progress **out);

// Records that the loop has made progress. Ends a pause.
cic_status cic_progress_checkpoint(const cic_progress *progress);

// Stops watching until the next checkpoint: call it before a wait that is expected to be long.
cic_status cic_progress_pause(const cic_progress *progress);

// Stops watching, and frees `progress`.
void cic_progress_free(cic_progress *progress);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* CIC_H */
