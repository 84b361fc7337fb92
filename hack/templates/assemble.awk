# Joins parts into one template. A part is YAML with two directives:
#
#   #define NAME    the lines that follow are added to section NAME
#   #insert NAME    that section, from every part in turn, indented like the directive
#
# The result is the section "file". Lines before a part's first #define are its description.

FNR == 1 { section = "" }
$1 == "#define" { section = $2; next }
section != "" && NF { body[section, ++size[section]] = $0 }

function depth(line) {
    match(line, /^ */)
    return RLENGTH
}

function expand(name, indent,    i, line, words) {
    for (i = 1; i <= size[name]; i++) {
        line = body[name, i]
        split(line, words, " ")
        if (words[1] == "#insert")
            expand(words[2], indent substr(line, 1, depth(line)))
        else
            out[++lines] = indent line
    }
}

END {
    expand("file", "")
    for (i = 1; i <= lines; i++) {
        # A key that no part had anything for is left out.
        if (out[i] ~ /^ *[A-Za-z]+:$/ && depth(out[i + 1]) <= depth(out[i]))
            continue
        print out[i]
    }
}
