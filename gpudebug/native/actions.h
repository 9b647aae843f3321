/* The values of gpudebug.store.events.Action. */
#pragma once

enum { ACTION_ALLOCATE = 1, ACTION_FREE = 2, ACTION_FAILURE = 3 };
