/* The routes under /admin, which show the workers and change what they hold: docs/routing.md. Event
 * loop only. */
#pragma once

#include "gateway/api/inquiry.h"

inquiry_function admin_status;
inquiry_function admin_workers;
inquiry_function admin_tree;

inquiry_function admin_list;
inquiry_function admin_drop;
inquiry_function admin_verify;
inquiry_function admin_purge;
