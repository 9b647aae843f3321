/* The interpreter's own frames, in each version. Define Py_BUILD_CORE_MODULE before Python.h. */
#pragma once

#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe.h>
#else
#include <internal/pycore_frame.h>
#endif

#if PY_VERSION_HEX >= 0x030D0000
#define TOP_FRAME(state) ((state)->current_frame)
#define CODE_OF(frame) _PyFrame_GetCode(frame)
#define INSTRUCTION_OF(frame) ((frame)->instr_ptr)
#else
#define TOP_FRAME(state) ((state)->cframe->current_frame)
#define CODE_OF(frame) ((frame)->f_code)
#define INSTRUCTION_OF(frame) ((frame)->prev_instr)
#endif

/* One that only marks a call from C. */
#if PY_VERSION_HEX >= 0x030E0000
#define IS_ENTRY_FRAME(frame) ((frame)->owner >= FRAME_OWNED_BY_INTERPRETER)
#elif PY_VERSION_HEX >= 0x030C0000
#define IS_ENTRY_FRAME(frame) ((frame)->owner == FRAME_OWNED_BY_CSTACK)
#else
#define IS_ENTRY_FRAME(frame) 0
#endif
