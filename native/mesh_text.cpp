#include "mesh_text.h"

#include <locale.h>
#include <stdlib.h>
#ifdef __APPLE__
#include <xlocale.h>
#endif

#include <charconv>
#include <string>

namespace stoker {

static bool is_digit(char c) { return c >= '0' && c <= '9'; }

bool parse_real(Bytes word, double& value) {
  const char *first = reinterpret_cast<const char*>(word.data), *last = first + word.size;
#ifdef __cpp_lib_to_chars
  // Several times faster, but not in every standard library, and it refuses a "+" and what overflows.
  if (const auto [end, error] = std::from_chars(first, last, value); error == std::errc() && end == last) return true;
#endif
  static const locale_t plain = newlocale(LC_ALL_MASK, "C", locale_t{});
  std::string text(first, last);
  // Exporters that follow their user's locale write "0,5". Numbers are set apart by blanks, so it means nothing else.
  if (const size_t comma = text.find(','); comma != std::string::npos && is_digit(text[comma + 1])) {
    text[comma] = '.';
  }
  char* end;
  value = strtod_l(text.c_str(), &end, plain);
  const bool hexadecimal = text.find_first_of("xX") != std::string::npos;
  return word.size && end == text.c_str() + word.size && !hexadecimal;
}

}  // namespace stoker
