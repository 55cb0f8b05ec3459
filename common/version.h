/* Which build this is. DOGEAR_VERSION names only the release. */
#pragma once

/* As in 0.1.0-812: the release, and the number of commits in the checkout, or 1 without git. The
 * Debian package takes it for its own, so that a later checkout of one release is an upgrade. */
extern const char VERSION_WITH_REVISION[];
