/* The ways in which models spell a tool call. The reply's parser and its constraint both go by this
 * table, and a template's form is the one in which it renders a call from the history. */
#pragma once

enum call_form { CALL_FORM_NONE, CALL_FORM_XML, CALL_FORM_JSON, CALL_FORM_GLM, CALL_FORM_COUNT };

#define CALL_OPENER "<tool_call>"
#define CALL_CLOSER "</tool_call>"

/* A call is: CALL_OPENER before_name NAME after_name ARGUMENTS after_arguments CALL_CLOSER.
 *
 * In the JSON form the arguments are an object. In the others each is: before_key KEY after_key
 * VALUE after_value, where a string is bare and any other value is JSON. */
struct call_markers {
    const char *before_name;
    const char *after_name;
    const char *before_key; /* these three are NULL in the JSON form */
    const char *after_key;
    const char *after_value;
    const char *after_arguments;
    const char *between_calls;
};

static const struct call_markers CALL_MARKERS[CALL_FORM_COUNT] = {
    [CALL_FORM_XML] = {.before_name = "\n<function=",
                       .after_name = ">\n",
                       .before_key = "<parameter=",
                       .after_key = ">\n",
                       .after_value = "\n</parameter>\n",
                       .after_arguments = "</function>\n",
                       .between_calls = "\n"},
    [CALL_FORM_JSON] = {.before_name = "\n{\"name\": \"",
                        .after_name = "\", \"arguments\": ",
                        .after_arguments = "}\n",
                        .between_calls = "\n"},
    [CALL_FORM_GLM] = {.before_name = "",
                       .after_name = "",
                       .before_key = "<arg_key>",
                       .after_key = "</arg_key><arg_value>",
                       .after_value = "</arg_value>",
                       .after_arguments = "",
                       .between_calls = ""},
};
