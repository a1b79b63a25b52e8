#include "backends/vulkan/disk_cache.h"

#include <array>
#include <cstdlib>
#include <fstream>
#include <random>

namespace kvattn::vulkan {
namespace {

namespace fs = std::filesystem;

constexpr size_t kDigits = 16;
constexpr uintmax_t kMaxFileBytes = 64 << 20;

// 64-bit FNV-1a, in hexadecimal. Unlike std::hash, it is the same in every build.
std::string digest(std::initializer_list<std::string_view> parts) {
  uint64_t hash = 0xCBF29CE484222325;
  for (const std::string_view part : parts) {
    for (const char byte : part) hash = (hash ^ static_cast<uint8_t>(byte)) * 0x100000001B3;
  }
  std::string text;
  for (; text.size() < kDigits; hash <<= 4) text += "0123456789abcdef"[hash >> 60];
  return text;
}

fs::path directory() {
  constexpr std::array<std::array<const char*, 2>, 3> kPlaces{{{"KVATTN_CACHE", "vulkan"},
                                                               {"XDG_CACHE_HOME", "kvattn/vulkan"},
                                                               {"HOME", ".cache/kvattn/vulkan"}}};
  for (const auto& [variable, below] : kPlaces) {
    const char* root = std::getenv(variable);
    if (root != nullptr && *root != '\0') return fs::path(root) / below;
  }
  return {};
}

}  // namespace

CacheFile::CacheFile(std::string_view subject, std::string version)
    : path_(directory()), version_(std::move(version)) {
  if (!path_.empty()) path_ /= digest({subject});
  version_ += subject;
}

std::string CacheFile::checksum(std::string_view data) const { return digest({version_, data}); }

std::string CacheFile::read() const {
  std::error_code error;
  const uintmax_t size = fs::file_size(path_, error);
  if (error || size < kDigits || size > kMaxFileBytes) return {};
  std::string bytes(size, '\0');
  std::ifstream(path_, std::ios::binary).read(bytes.data(), std::ssize(bytes));
  std::string data = bytes.substr(kDigits);
  return bytes.starts_with(checksum(data)) ? data : std::string();
}

// Under another name first, so that no reader meets half a file.
void CacheFile::write(std::string_view data) const {
  if (path_.empty()) return;
  std::error_code error;
  fs::create_directories(path_.parent_path(), error);
  const fs::path draft = path_.string() + "." + std::to_string(std::random_device()());
  std::ofstream file(draft, std::ios::binary);
  file << checksum(data) << data;
  file.close();
  if (file) fs::rename(draft, path_, error);
  fs::remove(draft, error);
}

}  // namespace kvattn::vulkan
