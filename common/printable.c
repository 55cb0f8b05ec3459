#include "common/printable.h"

#include <string.h>
#include <utf8proc.h>

size_t printable_make(char *bytes, size_t length, enum printable_form form)
{
    size_t kept = 0;
    for (size_t at = 0; at < length;) {
        utf8proc_int32_t character;
        utf8proc_ssize_t width = utf8proc_iterate((const utf8proc_uint8_t *)bytes + at,
                                                  (utf8proc_ssize_t)(length - at), &character);
        bool is_layout = form == PRINTABLE_PROSE && (character == '\n' || character == '\t');
        if (width > 0 && (is_layout || utf8proc_category(character) != UTF8PROC_CATEGORY_CC)) {
            memmove(bytes + kept, bytes + at, (size_t)width);
            kept += (size_t)width;
        } else if (form != PRINTABLE_PROSE || character != '\r') {
            bytes[kept++] = '?';
        }
        at += (size_t)MAX(width, 1);
    }
    return kept;
}
