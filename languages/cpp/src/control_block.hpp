// Shared memory through which the agent observes the running call and revokes later ones. See docs/protocol.md.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace scaler {

// Returns the CRC-32 of the encoded `result`, seeded with `call_number`.
std::uint32_t compute_checksum(std::uint64_t call_number, std::string_view result);

class ControlBlock {
 public:
  explicit ControlBlock(int descriptor);
  ControlBlock(const ControlBlock&) = delete;
  ControlBlock& operator=(const ControlBlock&) = delete;
  ~ControlBlock();

  // Publishes `call_number` as the current call. Returns false if the agent has revoked it.
  bool try_start_call(std::uint64_t call_number);
  // Sets the deadline to `timeout_seconds` from now, or clears it for zero.
  void set_deadline(double timeout_seconds);

  // Starts an empty journal whose first entry will belong to the call `first_call`.
  void reset_journal(std::uint64_t first_call);
  // Appends the encoded `result` of the call `call_number`. Returns false if the journal is full.
  bool append_to_journal(std::uint64_t call_number, std::string_view result);

 private:
  struct Layout;
  Layout* memory_;
  std::size_t journal_size_ = 0;
};

}  // namespace scaler
