/* Decides whether an operation is logged, is untraced code that may write, and is checked. */
#include "checks.h"

static Callee *callees;
static int32_t callee_capacity;

static PyObject *receiver_of(PyObject *function) {
    if (PyMethod_Check(function)) return PyMethod_GET_SELF(function);
    PyObject *self = PyCFunction_Check(function) ? ((PyCFunctionObject *)function)->m_self : NULL;
    return self && !PyModule_Check(self) ? self : NULL;
}

static int is_idle(void) { return is_paused() && !is_checking() && !is_inspecting(); }

int resolve_callee(PyObject *function, Callee *callee) {
    /* What it has in common with callables that are treated alike: its code, or its type. */
    PyObject *self = receiver_of(function), *shared = (PyObject *)Py_TYPE(function);
    PyObject *plain = PyMethod_Check(function) ? PyMethod_GET_FUNCTION(function) : function;
    if (PyFunction_Check(plain)) shared = PyFunction_GET_CODE(plain);
    else if (plain != function) shared = plain;
    uint64_t first = address(shared), second = 1;
    if (self) {
        if (PyCFunction_Check(function)) first = address(((PyCFunctionObject *)function)->m_ml);
        second = address(PyType_Check(self) ? self : (PyObject *)Py_TYPE(self));
    }
    int32_t index = int_map_get(&state.callees, first, second);
    if (index < 0) index = int_map_get(&state.callees, address(function), 0);
    if (index < 0 && plain != function) index = int_map_get(&state.callees, address(plain), second);
    if (index >= 0) return *callee = callees[index], 0;

    *callee = (Callee){CALLEE_QUIET};
    PyObject *answer = is_idle() ? NULL : ask("callee", "(O)", function);
    Callee told;
    int scope, parsed = read_answer(answer, "(iiiIpp)", &scope, &told.action, &told.target,
                                    &told.written, &told.special, &told.takes_self);
    Py_XDECREF(answer);
    if (!parsed) return tell(NULL);
    *callee = told;
    if (scope == SCOPE_NONE || !state.pins) return 0;
    if (scope == SCOPE_OBJECT) first = address(shared = function), second = 0;
    if (scope == SCOPE_METHOD) first = address(shared = plain);
    if (PyList_Append(state.pins, shared) < 0) return -1;
    if (second > 1 && PyList_Append(state.pins, (PyObject *)(uintptr_t)second) < 0) return -1;
    if (reserve_slot(&callees, &callee_capacity, state.callee_count, sizeof(Callee)) < 0) return 0;
    callees[state.callee_count] = *callee;
    int_map_put(&state.callees, first, second, state.callee_count++);
    return 0;
}

/* Logs a traced operation, unless that is paused, and checks it whether it is traced or not. */
static int start(const Operation *operation, int is_traced) {
    int is_logged = operation->callee.action != CALLEE_ONLY_CHECKED && is_traced && !is_paused();
    int began = !is_traced ? before_untraced(operation) : is_logged ? begin(operation) : 0;
    if (began < 0 || !(is_checking() || is_inspecting())) return began;
    if (checking.open) check_settle();
    int32_t call_id = began ? current_call() : -1;
    int may_hold = is_traced || operation->callee.takes_self;
    int checked = is_checking() ? check_begin(operation, call_id, may_hold) : 0;
    if (checked >= 0 && is_inspecting()) checked = check_inspect(operation, is_traced, checked);
    if (began) restart_clock();
    return checked < 0 ? -1 : began | checked * BEGAN_CHECK;
}

/* Such code is not checked, as it gives no result, but it may write to any array. */
static int start_unseen_write(const Operation *operation) {
    distrust_readings();
    return before_untraced(operation);
}

/* A sequence's ends stand for the whole, so that `max(long_list)` is not scanned twice. */
static int holds_traced(PyObject *value) {
    if (!PyList_CheckExact(value) && !PyTuple_CheckExact(value)) return kind_of(value) >= KIND_SCALAR;
    Py_ssize_t last = PySequence_Fast_GET_SIZE(value) - 1;
    if (last >= 0 && kind_of(PySequence_Fast_GET_ITEM(value, last)) >= KIND_SCALAR) return 1;
    /* `kind_of` may have run Python, which lets another thread empty the list. */
    return PySequence_Fast_GET_SIZE(value) && kind_of(PySequence_Fast_GET_ITEM(value, 0)) >= KIND_SCALAR;
}

int begin_call(int32_t site, PyObject *function, PyObject *const *operands, Py_ssize_t count,
               PyObject *keywords) {
    Operation operation = {site, {0}, function, operands, count, keywords};
    if (resolve_callee(function, &operation.callee) < 0) return -1;
    int action = operation.callee.action;
    if (function == checking.print && check_shown(site, operands, count) < 0) return -1;
    if (action == CALLEE_QUIET)
        return operation.callee.special ? before_pythons_own(&operation) : 0;
    int is_traced = action != CALLEE_FOREIGN;
    if (!is_traced && !(operation.callee.takes_self && is_checking())) return start(&operation, 0);
    if (action == CALLEE_IF_GIVEN_ARRAYS) {
        int given = 0, foreign = 0;
        for (Py_ssize_t i = 0; i < count; i++) {
            PyObject *operand = operands[i];
            given |= holds_traced(operand);
            foreign |= kind_of(operand) == KIND_FOREIGN;
            /* The user's own code is better traced than taken for a callback. */
            if (PyFunction_Check(operand) || kind_of(operand) == KIND_USER) {
                return before_pythons_own(&operation);
            }
        }
        if (foreign) return start(&operation, 0);
        if (!given) return before_pythons_own(&operation);
    }
    if (is_idle()) return 0;
    if (!operation.callee.takes_self) return start(&operation, 1);
    PyObject *small[16], *self = receiver_of(function);
    PyObject **all = count < 16 ? small : PyMem_New(PyObject *, count + 1);
    if (!all) return PyErr_NoMemory(), -1;
    all[0] = self ? self : function;
    if (count) memcpy(all + 1, operands, count * sizeof *all);
    operation.operands = all;
    operation.count++;
    int status = start(&operation, is_traced);
    if (all != small) PyMem_Free(all);
    return status;
}

int begin_operator(int32_t site, PyObject *const *operands, Py_ssize_t count) {
    int left = kind_of(operands[0]), right = count > 1 ? kind_of(operands[1]) : left;
    int in_place = sites[site].form == SITE_IN_PLACE, action = CALLEE_TRACED;
    int is_users = left == KIND_USER || right == KIND_USER; /* its own methods are traced */
    int is_untraced = left == KIND_FOREIGN && in_place && !is_users;
    if (is_users || (left < KIND_SCALAR && right < KIND_SCALAR && !is_untraced)) {
        /* Not for the log, but it may be a table whose class `--into` or the user has a part in. */
        PyObject *own = left == KIND_PLAIN ? operands[count - 1] : operands[0];
        if (left + right == KIND_PLAIN || !is_checking() || sight_of(own) != SIGHT_ARRAY) return 0;
        action = CALLEE_ONLY_CHECKED;
    }
    /* Formatting, repeating, extending and searching are Python's work, whatever the items. */
    if (PyUnicode_CheckExact(operands[0]) && right != KIND_LIBRARY) return 0;
    if (left == KIND_PLAIN && in_place && PyList_Check(operands[0])) return 0;
    if (is_idle() || site_constant(site) < 0) return tell(NULL);
    Operation operation = {
        site, {action, sites[site].target, in_place}, NULL, operands, count};
    return is_untraced ? start_unseen_write(&operation) : start(&operation, 1);
}

/* `form` is a value of `Form`, or "truth"; `name` is the attribute, if it is one. */
int begin_access(int32_t site, const char *form, PyObject *name, PyObject *const *operands,
                 Py_ssize_t count) {
    int writes = form[0] == 's' || form[0] == 'd', kind = kind_of(operands[0]);
    int is_untraced = kind == KIND_FOREIGN && writes;
    if ((kind < KIND_SCALAR && !is_untraced) || is_idle()) return 0;
    int32_t target = int_map_get(&state.constants, address(form), address(name) + 2);
    if (target < 0) {
        target = take_number(ask("access_target", "(sO)", form, or_none(name)));
        if (target < 0 || !state.pins || PyList_Append(state.pins, or_none(name)) < 0) {
            return tell(NULL);
        }
        int_map_put(&state.constants, address(form), address(name) + 2, target);
    }
    Operation operation = {site, {CALLEE_TRACED, target, writes}, NULL, operands, count};
    if (writes && !PyArray_CheckExact(operands[0])) distrust_readings(); /* as through `a.flat` */
    return is_untraced ? start_unseen_write(&operation) : start(&operation, 1);
}
