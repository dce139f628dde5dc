// A MessagePack string must be UTF-8, and a std::string need not be.
#pragma once

#include <string>
#include <string_view>

namespace scaler {

// Returns `bytes` with each byte that is not valid UTF-8 replaced by \xNN.
std::string escape_invalid_utf8(std::string_view bytes);

}  // namespace scaler
