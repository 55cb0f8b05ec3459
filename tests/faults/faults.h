/* Fails the Nth allocation or I/O call of a program that is linked with faults.c, whichever thread
 * makes it. The program's own code is as it ships: the linker redirects its calls. */
#pragma once

#include <stdatomic.h>

#include "common/base.h"

enum fault_kind { FAULT_NONE, FAULT_MEMORY, FAULT_IO };

/* tests/support/faults.py writes the same fields, in the file that DOGEAR_FAULTS names. */
struct fault_plan {
    _Atomic int32_t countdown; /* the call that brings it to 0 fails */
    _Atomic int32_t lasting;   /* and then every later one too */
    _Atomic int32_t kind;
};

void faults_arm(enum fault_kind kind, int32_t nth, bool lasting);
/* Whether a call has failed. */
bool faults_disarm(void);

/* Set by a thread while its calls are neither to count nor to fail. */
extern _Thread_local bool faults_spared;
