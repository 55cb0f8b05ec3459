/* The routes that show and change what workers hold: docs/routing.md. Event loop only. */
#pragma once

#include "gateway/api/routes.h"

route_handler admin_list;
route_handler admin_drop;
route_handler admin_verify;
route_handler admin_purge;
