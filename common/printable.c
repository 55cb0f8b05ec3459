#include "common/printable.h"

#include <utf8proc.h>

#include "common/unicode.h"

size_t printable_make(char *bytes, size_t length, enum printable_form form)
{
    size_t kept = 0;
    for (size_t start = 0, end = 0; start < length; start = end) {
        int32_t character = unicode_next((struct text){bytes, length}, &end);
        bool is_layout = form == PRINTABLE_PROSE && (character == '\n' || character == '\t');
        if (character >= 0 && (is_layout || utf8proc_category(character) != UTF8PROC_CATEGORY_CC)) {
            memmove(bytes + kept, bytes + start, end - start);
            kept += end - start;
        } else if (form != PRINTABLE_PROSE || character != '\r') {
            bytes[kept++] = '?';
        }
    }
    return kept;
}
