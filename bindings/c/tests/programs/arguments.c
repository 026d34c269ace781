// Mistakes in calls.
#include "story.h"

#define REFUSES(call) GIVES(INVALID_ARGUMENT, call)
#define NEEDS(name, call) (REFUSES(call), SAYS("`" name "` is NULL"))

static void null_results(const cic_key *key, uint64_t ptr) {
  char bytes[CIC_KEY_CAP] = {0};
  NEEDS("out", cic_config_new(NULL));
  NEEDS("out", cic_own_id(NULL));
  NEEDS("out", cic_driver_describe(NULL));
  NEEDS("out", cic_device_describe(0, NULL));
  NEEDS("out", cic_register(ptr, 1, NULL));
  NEEDS("out", cic_key_for(ptr, 1, NULL));
  NEEDS("out", cic_collect(NULL));
  NEEDS("out", cic_buffer_new(CIC_KIND_ANY, 0, 1, NULL));
  NEEDS("out", cic_key_unpack(bytes, 1, NULL));
  NEEDS("out", cic_key_slice(key, 0, 1, NULL));
  NEEDS("out", cic_key_describe(key, NULL));
  NEEDS("out", cic_key_from_legacy(bytes, 1, NULL, NULL));
  NEEDS("out", cic_map(key, 0, NULL));
  NEEDS("out", cic_map_packed(bytes, 1, 0, NULL));
  NEEDS("out", cic_try_map(key, 0, NULL));
  NEEDS("out", cic_stats(NULL));
  NEEDS("out", cic_transfer_prepare(CIC_READ, 0, &key, 1, NULL, 0, NULL));
  NEEDS("out", cic_events_fd(NULL));
  NEEDS("out", cic_events_next(0, NULL));
  NEEDS("out", cic_ipc_event_new(0, NULL));
  NEEDS("out", cic_mailbox_new(NULL));
  NEEDS("out", cic_progress_new("loop", NULL));
  NEEDS("len", cic_key_pack(key, bytes, sizeof bytes, NULL));
  NEEDS("len", cic_peer_stats(NULL, 0, NULL));
  CHECK(stats().misses == 0);
}

static void null_handles(uint64_t ptr) {
  char bytes[CIC_KEY_CAP] = {0};
  size_t len;
  int number;
  bool flag;
  cic_key *key;
  cic_key_info info;
  cic_mapping mapping;
  cic_notification note;
  NEEDS("config", cic_config_set(NULL, "log", "warn"));
  NEEDS("r", cic_registration_pack(NULL, bytes, sizeof bytes, &len));
  NEEDS("r", cic_registration_portable_key(NULL, &key));
  NEEDS("r", cic_registration_keep_alive(NULL, count_up, NULL));
  NEEDS("r", cic_revoke(NULL, 0));
  NEEDS("buffer", cic_buffer_read(NULL, 0, bytes, 1));
  NEEDS("buffer", cic_buffer_write(NULL, 0, bytes, 1));
  NEEDS("key", cic_key_pack(NULL, bytes, sizeof bytes, &len));
  NEEDS("key", cic_key_slice(NULL, 0, 1, &key));
  NEEDS("key", cic_key_describe(NULL, &info));
  NEEDS("key", cic_map(NULL, 0, &mapping));
  NEEDS("key", cic_try_map(NULL, 0, &mapping));
  NEEDS("key", cic_read(NULL, 0, ptr, NULL, 0));
  NEEDS("key", cic_write(NULL, 0, ptr, NULL, 0));
  NEEDS("mapping", cic_unmap_after(NULL, NULL));
  NEEDS("mapping", cic_mapping_check(NULL));
  NEEDS("mapping", cic_mapping_key_id(NULL, &info.id));
  NEEDS("mapping", cic_mapping_read(NULL, 0, bytes, 1));
  NEEDS("mapping", cic_mapping_write(NULL, 0, bytes, 1));
  NEEDS("peer", cic_release_peer(NULL, NULL));
  NEEDS("t", cic_transfer_set_method(NULL, CIC_METHOD_AUTO, NULL));
  NEEDS("t", cic_transfer_keep_alive(NULL, count_up, NULL));
  NEEDS("t", cic_transfer_post(NULL, NULL));
  NEEDS("t", cic_transfer_post_with(NULL, &(cic_post){0}));
  NEEDS("t", cic_transfer_wait(NULL, 0));
  NEEDS("t", cic_transfer_is_done(NULL, &flag));
  NEEDS("t", cic_transfer_hold_back(NULL, NULL));
  NEEDS("event", cic_ipc_event_pack(NULL, bytes, sizeof bytes, &len));
  NEEDS("event", cic_ipc_event_record(NULL, NULL));
  NEEDS("event", cic_ipc_event_hold_back(NULL, NULL));
  NEEDS("event", cic_ipc_event_is_done(NULL, &flag));
  NEEDS("mailbox", cic_mailbox_pack(NULL, bytes, sizeof bytes, &len));
  NEEDS("mailbox", cic_mailbox_fd(NULL, &number));
  NEEDS("mailbox", cic_mailbox_receive(NULL, 0, &note));
  NEEDS("notifier", cic_notifier_send(NULL, bytes, 1, 0));
  NEEDS("progress", cic_progress_checkpoint(NULL));
  NEEDS("progress", cic_progress_pause(NULL));
  CHECK(!cic_registration_key(NULL) && !cic_buffer_registration(NULL) && !cic_buffer_ptr(NULL));

  cic_config_free(NULL);
  cic_registration_free(NULL);
  cic_buffer_free(NULL);
  cic_buffer_free_after(NULL, NULL);
  cic_key_free(NULL);
  cic_unmap(NULL);
  cic_transfer_free(NULL);
  cic_ipc_event_free(NULL);
  cic_notification_free(NULL);
  cic_mailbox_free(NULL);
  cic_notifier_free(NULL);
  cic_progress_free(NULL);
}

static void null_arrays(cic_buffer *buffer) {
  const cic_key *key = key_of(buffer), *keys[] = {key, NULL};
  cic_registration *registrations[] = {cic_buffer_registration(buffer), NULL};
  char bytes[64] = {0};
  size_t len;
  cic_key *made;
  cic_mapping mapping;
  cic_transfer *t;
  cic_ipc_event *event;
  cic_notifier *notifier;
  cic_progress *progress;
  cic_peer_id peer;
  NEEDS("bytes", cic_key_unpack(NULL, 1, &made));
  NEEDS("bytes", cic_map_packed(NULL, 1, 0, &mapping));
  NEEDS("bytes", cic_buffer_write(buffer, 0, NULL, 1));
  NEEDS("bytes", cic_ipc_event_open(NULL, 64, 0, &event));
  NEEDS("buf", cic_buffer_read(buffer, 0, NULL, 1));
  NEEDS("buf", cic_key_pack(key, NULL, CIC_KEY_CAP, &len));
  NEEDS("address", cic_notifier_connect(NULL, 1, &notifier));
  NEEDS("address", cic_address_peer(NULL, 1, &peer));
  NEEDS("name", cic_progress_new(NULL, &progress));
  NEEDS("handle", cic_key_from_legacy(NULL, 1, NULL, &made));
  NEEDS("chunks", cic_key_from_vmm(NULL, 1, NULL, &made));
  NEEDS("pool", cic_key_from_pool(NULL, bytes, 1, NULL, &made));
  NEEDS("pointer", cic_key_from_pool(&(cic_handle){0}, NULL, 1, NULL, &made));
  NEEDS("registrations", cic_revoke_all(NULL, 1, 0));
  NEEDS("registrations[1]", cic_revoke_all(registrations, 2, 0));
  NEEDS("keys", cic_prefetch(NULL, 1, 0));
  NEEDS("keys[1]", cic_prefetch(keys, 2, 0));
  NEEDS("keys[1]", cic_transfer_prepare(CIC_READ, 0, keys, 2, NULL, 0, &t));
  NEEDS("blocks", cic_transfer_prepare(CIC_READ, 0, keys, 1, NULL, 1, &t));
  NEEDS("runs", cic_transfer_prepare_strided(CIC_READ, 0, keys, 1, NULL, 1, &t));
  NEEDS("pages", cic_transfer_prepare_pages(CIC_READ, 0, keys, 1, NULL, &t));
  NEEDS("local", cic_transfer_prepare_pages(CIC_READ, 0, keys, 1, &(cic_pages){.n_pages = 1}, &t));

  OK(cic_revoke_all(NULL, 0, 0));
  OK(cic_prefetch(NULL, 0, 0));
  OK(cic_transfer_prepare(CIC_READ, 0, NULL, 0, NULL, 0, &t));
  NEEDS("options", cic_transfer_post_with(t, NULL));
  NEEDS("notifier", cic_transfer_post_with(t, &(cic_post){.note = "x", .note_len = 1}));
  NEEDS("release", cic_transfer_keep_alive(t, NULL, NULL));
  cic_transfer_free(t);
}

void null_arguments_get_a_status(void) {
  CHECK(strcmp(cic_last_error(), "") == 0);
  cic_buffer *buffer = patterned_buffer(CIC_KIND_ANY);
  null_results(key_of(buffer), cic_buffer_ptr(buffer));
  null_handles(cic_buffer_ptr(buffer));
  null_arrays(buffer);
  cic_buffer_free(buffer);
}

// Room of exactly the size, from malloc, so that valgrind sees any byte past it.
#define PACKS_EXACTLY(pack, thing)                           \
  do {                                                       \
    size_t len = 0, again = 0;                               \
    GIVES(OUT_OF_RANGE, pack(thing, NULL, 0, &len));         \
    CHECK(len > 0 && len <= CIC_KEY_CAP);                    \
    char *room = calloc(len, 1);                             \
    GIVES(OUT_OF_RANGE, pack(thing, room, len - 1, &again)); \
    CHECK(again == len && room[0] == 0);                     \
    OK(pack(thing, room, len, &again));                      \
    free(room);                                              \
  } while (0)

void short_and_wrong_arguments_get_a_status(void) {
  cic_buffer *buffer = patterned_buffer(CIC_KIND_ANY), *no_buffer = buffer;
  const cic_key *key = key_of(buffer);
  cic_mailbox *mailbox;
  cic_ipc_event *event, *no_event;
  OK(cic_mailbox_new(&mailbox));
  OK(cic_ipc_event_new(0, &event));
  PACKS_EXACTLY(cic_registration_pack, cic_buffer_registration(buffer));
  PACKS_EXACTLY(cic_key_pack, key);
  PACKS_EXACTLY(cic_mailbox_pack, mailbox);
  PACKS_EXACTLY(cic_ipc_event_pack, event);

  char bytes[CIC_KEY_CAP];
  size_t len;
  cic_key *made;
  cic_mapping mapping;
  cic_notifier *notifier;
  OK(cic_key_pack(key, bytes, sizeof bytes, &len));
  for (size_t cut = 0; cut < len; cut++) {
    GIVES(INVALID_KEY, cic_key_unpack(bytes, cut, &made));
    GIVES(INVALID_KEY, cic_map_packed(bytes, cut, 0, &mapping));
  }
  REFUSES(cic_key_unpack(bytes, (size_t)-1, &made));
  GIVES(INVALID_KEY, cic_notifier_connect(bytes, len, &notifier));
  GIVES(INVALID_KEY, cic_ipc_event_open(bytes, 63, 0, &no_event));
  GIVES(OUT_OF_RANGE, cic_key_slice(key, MIB, 1, &made));
  GIVES(OUT_OF_RANGE, cic_buffer_read(buffer, MIB, bytes, 1));

  cic_transfer *t;
  cic_device_info device;
  cic_chunk chunk = {.len = MIB, .handle = {.handle_type = CIC_HANDLE_FD, .fd = -1}};
  REFUSES(cic_map(key, -1, &mapping)), SAYS("`device` is -1");
  REFUSES(cic_map(key, 99, &mapping)), SAYS("no device 99");
  REFUSES(cic_device_describe(99, &device));
  REFUSES(cic_forget_device(-1));
  REFUSES(cic_buffer_new(5, 0, MIB, &no_buffer)), SAYS("`kind` is 5"), CHECK(!no_buffer);
  REFUSES(cic_key_from_vmm(&chunk, 1, NULL, &made)), SAYS("`fd` is -1");
  REFUSES(cic_key_from_pool(&(cic_handle){0}, bytes, 1, NULL, &made)), SAYS("`handle_type` is 0");
  REFUSES(cic_ipc_event_record(event, CIC_NO_STREAM));
  REFUSES(cic_transfer_prepare(2, 0, &key, 1, NULL, 0, &t)), SAYS("`op` is 2");
  cic_block blocks[] = {{cic_buffer_ptr(buffer), 8, 8, 0}, {cic_buffer_ptr(buffer), 8, 8, 1}};
  GIVES(INVALID_BLOCK, cic_transfer_prepare(CIC_READ, 0, &key, 1, blocks, 2, &t)), SAYS("block 1");
  OK(cic_transfer_prepare(CIC_READ, 0, &key, 1, blocks, 1, &t));
  REFUSES(cic_transfer_wait(t, 0)), SAYS("not been posted");
  REFUSES(cic_transfer_set_method(t, 3, NULL));
  cic_registration *r;
  GIVES(NOT_SHAREABLE, cic_register((uintptr_t)bytes, 1, &r));

  CHECK(strcmp(cic_status_name(CIC_OK), "CIC_OK") == 0);
  CHECK(strcmp(cic_status_name(CIC_ERROR_PEER_GONE), "CIC_ERROR_PEER_GONE") == 0);
  CHECK(strcmp(cic_status_name(-7), "CIC_UNKNOWN_STATUS") == 0);
  cic_transfer_free(t);
  cic_ipc_event_free(event);
  cic_mailbox_free(mailbox);
  cic_buffer_free(buffer);
}

void unmapping_twice_or_after_a_failure_is_harmless(void) {
  cic_buffer *buffer = patterned_buffer(CIC_KIND_ANY);
  cic_mapping kept, twice, failed, zeroed = {0};
  OK(cic_map(key_of(buffer), 0, &kept));
  OK(cic_map(key_of(buffer), 0, &twice));
  memset(&failed, 0xff, sizeof failed);
  REFUSES(cic_map(key_of(buffer), 99, &failed));
  cic_unmap(&twice);
  CHECK(SAME(twice, zeroed) && SAME(failed, zeroed));
  cic_unmap(&twice);
  cic_unmap(&failed);
  OK(cic_unmap_after(&twice, NULL));
  REFUSES(cic_mapping_check(&twice)), SAYS("unmapped");

  CHECK(stats().leased_regions == 1);
  OK(cic_unmap_after(&kept, CIC_NO_STREAM));
  CHECK(stats().leased_regions == 0);
  cic_buffer_free(buffer);
}
