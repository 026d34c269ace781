// The calls of UCP that take a struct, for ucp.py.
#include <poll.h>
#include <ucp/api/ucp.h>

static ucp_context_h context;
ucp_worker_h worker;
// How often the endpoints' error handler has been called.
int peer_failures;

int start(const void **address, size_t *len) {
  ucp_params_t parameters = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                             .features = UCP_FEATURE_RMA | UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP};
  ucs_status_t status = ucp_init(&parameters, NULL, &context);
  if (status == UCS_OK) status = ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker);
  return status ? status : ucp_worker_get_address(worker, (ucp_address_t **)address, len);
}

void finish(void) {
  ucp_worker_destroy(worker);
  ucp_cleanup(context);
}

static void note_failure(void *data, ucp_ep_h endpoint, ucs_status_t status) {
  peer_failures++;
}

int connect_to(const void *address, int handles_errors, ucp_ep_h *out) {
  ucp_ep_params_t parameters = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                                .address = address,
                                .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                                .err_handler = {note_failure}};
  if (handles_errors) {
    parameters.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
  }
  return ucp_ep_create(worker, &parameters, out);
}

int map(void *address, size_t len, ucp_mem_h *handle, void **key, size_t *key_len) {
  ucp_mem_map_params_t parameters = {
      .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
      .address = address,
      .length = len};
  ucs_status_t status = ucp_mem_map(context, &parameters, handle);
  return status ? status : ucp_rkey_pack(context, *handle, key, key_len);
}

int unmap(ucp_mem_h handle) { return ucp_mem_unmap(context, handle); }

void *put_list(ucp_ep_h endpoint, size_t count, void **locals, size_t *lens, ucp_mem_h *handles,
               uint64_t *addresses, ucp_rkey_h *keys) {
  ucp_dt_local_sgl_t local = {.field_mask = UCP_DT_LOCAL_SGL_FIELD_BUFFERS |
                                            UCP_DT_LOCAL_SGL_FIELD_LENGTHS |
                                            UCP_DT_LOCAL_SGL_FIELD_MEMHS,
                              .buffers = locals, .lengths = lens, .memhs = handles};
  ucp_dt_remote_sgl_t remote = {.field_mask = UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS |
                                              UCP_DT_REMOTE_SGL_FIELD_LENGTHS |
                                              UCP_DT_REMOTE_SGL_FIELD_RKEYS,
                                .remote_addrs = addresses, .lengths = lens, .rkeys = keys};
  ucp_request_param_t parameters = {
      .op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REMOTE_DATATYPE |
                      UCP_OP_ATTR_FIELD_REMOTE | UCP_OP_ATTR_FIELD_REMOTE_COUNT,
      .datatype = ucp_dt_make_sgl(), .remote_datatype = ucp_dt_make_sgl(), .remote = &remote,
      .remote_count = count};
  return ucp_put_nbx(endpoint, &local, count, UCP_REMOTE_ADDR_INVALID, UCP_RKEY_INVALID, &parameters);
}

// Makes progress until the request is over, or nothing has happened for `timeout_ms`. It sleeps on
// the worker's fd, so a missing wake-up shows as UCS_INPROGRESS.
int await(void *request, int timeout_ms) {
  if (!UCS_PTR_IS_PTR(request)) return UCS_PTR_STATUS(request);
  struct pollfd events = {.events = POLLIN};
  ucp_worker_get_efd(worker, &events.fd);
  for (;;) {
    while (ucp_worker_progress(worker)) continue;
    ucs_status_t status = ucp_request_check_status(request);
    if (status != UCS_INPROGRESS) return ucp_request_free(request), status;
    if (ucp_worker_arm(worker) == UCS_OK && poll(&events, 1, timeout_ms) == 0) return status;
  }
}
