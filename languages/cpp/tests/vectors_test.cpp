// Checks the protocol's test vectors for the messages and the journal entries of a worker program.
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>

#include "channel.hpp"
#include "control_block.hpp"

using nlohmann::json;

std::string decode_hex(const std::string& hex) {
  std::string bytes;
  for (std::size_t index = 0; index < hex.size(); index += 2)
    bytes += static_cast<char>(std::stoi(hex.substr(index, 2), nullptr, 16));
  return bytes;
}

std::uint64_t parse_integer(const json& tagged) { return std::stoull(tagged["int"].get<std::string>()); }

bool matches_frame(const json& message, const std::string& frame) {
  const std::uint64_t first_field = parse_integer(message[1]);
  if (message[0] == "Offer") return scaler::encode_offer(first_field, message[2]) == frame;
  if (message[0] == "Skipped") return scaler::encode_skipped(first_field, parse_integer(message[2])) == frame;
  if (message[0] == "Results") {
    const json& result = message[2][0];
    scaler::Buffer results;
    result.is_array() ? scaler::append_error(results, result[0].get<std::string>())
                      : scaler::append_result(results, decode_hex(result["bin"]));
    return scaler::encode_results(first_field, 1, results, message[3]["float"]) == frame;
  }
  const scaler::Calls calls = scaler::decode_calls(std::string_view(frame).substr(4)).value();
  const json& payload = message[3][0];
  return calls.first == first_field && message[2] == calls.name &&
         (payload.is_null() ? !calls.arguments.at(0) : calls.arguments.at(0) == decode_hex(payload["bin"])) &&
         message[4][0]["float"] == calls.timeouts_seconds.at(0);
}

bool is_decoded_as(const std::string& frame, const std::string& expected_frame) {
  const auto calls = scaler::decode_calls(std::string_view(frame).substr(4));
  if (!calls || expected_frame.empty()) return !calls && expected_frame.empty();
  const scaler::Calls expected = scaler::decode_calls(std::string_view(expected_frame).substr(4)).value();
  return calls->first == expected.first && calls->name == expected.name && calls->arguments == expected.arguments &&
         calls->timeouts_seconds == expected.timeouts_seconds;
}

int main(int, char** arguments) {
  const json vectors = json::parse(std::ifstream(arguments[1]));
  int passed_count = 0;
  int failed_count = 0;
  const auto record_result = [&](bool has_passed, const json& vector) {
    ++(has_passed ? passed_count : failed_count);
    if (!has_passed) std::cout << "failed: " << vector << '\n';
  };
  for (const json& vector : vectors["frames"]) {
    if (vector["direction"].get<std::string>().find("program") == std::string::npos) continue;
    record_result(matches_frame(vector["message"], decode_hex(vector["frame"])), vector);
  }
  for (const json& vector : vectors.at("extensions")) {
    if (vector["direction"] != "agent to program") continue;
    record_result(is_decoded_as(decode_hex(vector["frame"]), decode_hex(vector["decoded_as"])), vector);
  }
  for (const json& vector : vectors.at("journal")) {
    const auto checksum = scaler::compute_checksum(parse_integer(vector["call"]), decode_hex(vector["result"]));
    record_result(checksum == std::stoul(vector["entry"].get<std::string>().substr(8, 8), nullptr, 16), vector);
  }
  std::cout << passed_count << " passed, " << failed_count << " failed\n";
  return failed_count > 0 || passed_count == 0 ? 1 : 0;
}
