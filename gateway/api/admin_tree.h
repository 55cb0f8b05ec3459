/* GET /admin/tree: the prefix tree that one worker can resume from. docs/web.md. Event loop only.
 */
#pragma once

#include "gateway/api/routes.h"

route_handler admin_tree;
