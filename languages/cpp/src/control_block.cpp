#include "control_block.hpp"

#include <arpa/inet.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstring>
#include <system_error>
#include <utility>

namespace scaler {
namespace {

constexpr std::size_t kControlBlockBytes = 1 << 18;
constexpr std::size_t kHeaderBytes = 64;
constexpr double kMaxTimeoutSeconds = 1e9;  // keeps the deadline within 64 bits

// kCrc32Tables[n][byte] is the CRC-32 remainder of `byte` followed by n zero bytes ("slicing-by-8").
constexpr auto kCrc32Tables = [] {
  std::array<std::array<std::uint32_t, 256>, 8> tables{};
  for (std::uint32_t byte = 0; byte < 256; ++byte) {
    std::uint32_t crc = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) * 0xedb88320U);
      table[byte] = crc;
    }
  }
  return tables;
}();

}  // namespace

std::uint32_t compute_checksum(std::uint64_t call_number, std::string_view result) {
  auto crc = ~static_cast<std::uint32_t>(call_number);
  for (; result.size() >= 8; result.remove_prefix(8)) {
    const std::uint64_t previous_crc = std::exchange(crc, 0);
    for (std::size_t index = 0; index < 8; ++index) {
      crc ^= kCrc32Tables[7 - index][(previous_crc >> (8 * index) ^ static_cast<unsigned char>(result[index])) & 0xff];
    }
  }
  for (const char byte : result) crc = kCrc32Tables[0][(crc ^ static_cast<unsigned char>(byte)) & 0xff] ^ (crc >> 8);
  return ~crc;
}

struct ControlBlock::Layout {
  std::atomic<std::uint64_t> current_call, revoked_below, deadline_ns, journal_first_call;
  alignas(kHeaderBytes) std::array<char, kControlBlockBytes - kHeaderBytes> journal;
};

ControlBlock::ControlBlock(int descriptor) {
  static_assert(sizeof(Layout) == kControlBlockBytes);
  void* address = mmap(nullptr, kControlBlockBytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (address == MAP_FAILED) {  // NOLINT(performance-no-int-to-ptr)
    throw std::system_error(errno, std::generic_category(), "run this with `scaler worker ADDRESS --command PROGRAM`");
  }
  memory_ = static_cast<Layout*>(address);
}

ControlBlock::~ControlBlock() { munmap(memory_, kControlBlockBytes); }

bool ControlBlock::try_start_call(std::uint64_t call_number) {
  memory_->current_call = call_number;
  return memory_->revoked_below <= call_number;
}

void ControlBlock::set_deadline(double timeout_seconds) {
  if (timeout_seconds <= 0) return memory_->deadline_ns.store(0, std::memory_order_release);
  const std::chrono::duration<double> timeout(std::min(timeout_seconds, kMaxTimeoutSeconds));
  const auto deadline = std::chrono::steady_clock::now().time_since_epoch() + timeout;
  memory_->deadline_ns =
      static_cast<std::uint64_t>(std::chrono::duration_cast<std::chrono::nanoseconds>(deadline).count());
}

void ControlBlock::reset_journal(std::uint64_t first_call) {
  memory_->journal_first_call = first_call;
  journal_size_ = 0;
}

bool ControlBlock::append_to_journal(std::uint64_t call_number, std::string_view result) {
  std::array<std::uint32_t, 2> header{};
  if (sizeof header + result.size() > memory_->journal.size() - journal_size_) return false;
  header = {htonl(static_cast<std::uint32_t>(result.size())), htonl(compute_checksum(call_number, result))};
  char* entry = memory_->journal.data() + journal_size_;
  std::memcpy(entry, header.data(), sizeof header);
  std::copy(result.begin(), result.end(), entry + sizeof header);
  journal_size_ += sizeof header + result.size();
  return true;
}

}  // namespace scaler
