/* Serves the web page: docs/web.md. It holds nothing but the program's own files, so it needs no
 * key. Event loop only. */
#pragma once

#include "gateway/api/routes.h"

/* GET / and /ui/NAME */
route_handler page_serve;
