#include <array>
#include <cstdio>
#include <new>

#include "api/boundary.h"
#include "common/choice.h"

namespace kvattn {
namespace {

// Fixed in size, so that running out of memory can be reported too.
thread_local std::array<char, 512> last_error{};

kva_status record(kva_status status, const char* message) {
  std::snprintf(last_error.data(), last_error.size(), "%s", message);
  return status;
}

}  // namespace

kva_status report_exception() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return record(error.status, error.what());
  } catch (const UnknownChoice& error) {
    return record(KVA_INVALID_ARGUMENT, error.what());
  } catch (const std::bad_alloc&) {
    return record(KVA_OUT_OF_MEMORY, "out of memory");
  } catch (const std::exception& error) {
    return record(KVA_INTERNAL_ERROR, error.what());
  } catch (...) {
    return record(KVA_INTERNAL_ERROR, "a callback threw an exception of unknown type");
  }
}

}  // namespace kvattn

const char* kva_version() { return KVATTN_VERSION; }

const char* kva_last_error() { return kvattn::last_error.data(); }

const char* kva_status_name(kva_status status) {
  switch (status) {
    case KVA_OK: return "ok";
    case KVA_INVALID_ARGUMENT: return "invalid argument";
    case KVA_UNSUPPORTED: return "unsupported";
    case KVA_WORKSPACE_TOO_SMALL: return "workspace too small";
    case KVA_OUT_OF_MEMORY: return "out of memory";
    case KVA_CANCELLED: return "cancelled";
    case KVA_INTERNAL_ERROR: return "internal error";
    case KVA_DEVICE_ERROR: return "device error";
    case KVA_CACHE_FULL: return "cache full";
    default: return "unknown status";
  }
}
