/* Serves the web page: docs/web.md. It holds nothing but the program's own files, so it needs no
 * key. Event loop only. */
#pragma once

#include "gateway/http/exchange.h"

/* Answers GET / or /ui/NAME. False if there is no such file, and the exchange is then still open.
 */
bool page_serve(struct exchange *exchange);
