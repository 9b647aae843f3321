/* What other C modules can ask of gpudebug.capture._interrupts. interrupts.py says what for. */
#pragma once

#include "capsules.h"

#define INTERRUPTS_MODULE "gpudebug.capture._interrupts"

typedef struct {
    /* Between these two, interrupts are held back, and debuggers and profilers see nothing. */
    void (*enter_our_code)(void);
    void (*leave_our_code)(void);
    /* What was held back takes effect at Python's next step. Call this before anything that may
     * block without taking one. Returns -1 with the user's exception. */
    int (*deliver_before_blocking)(void);
} InterruptsApi;
