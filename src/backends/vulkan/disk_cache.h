// Keeps what a driver made of one pipeline, in a file of its own. Drivers trust such data, so a
// checksum keeps a damaged or outdated file from them. No failure here is an error.
#pragma once

#include <filesystem>
#include <string>

namespace kvattn::vulkan {

class CacheFile {
 public:
  // `subject` picks the file. `version` must match too, or else the file will be replaced.
  CacheFile(std::string_view subject, std::string version);

  // Empty if there is nothing sound.
  [[nodiscard]] std::string read() const;
  void write(std::string_view data) const;

 private:
  [[nodiscard]] std::string checksum(std::string_view data) const;

  std::filesystem::path path_;  // empty if there is nowhere to keep it
  std::string version_;
};

}  // namespace kvattn::vulkan
