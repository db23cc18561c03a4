"""The values of `format`. Each expression matches only valid values, and all the usual ones."""

_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"  # in any year
_DATE = f"({_YEAR}-{_DAY}|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_LOCAL_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,6}})?"
_TIME = f"{_LOCAL_TIME}(Z|[+-]{_CLOCK})"
LOCAL_DATE_TIME = f"{_DATE}T{_LOCAL_TIME}"

_N = "[0-9]{1,9}"
_DURATION_TIME = f"T({_N}H({_N}M({_N}S)?)?|{_N}M({_N}S)?|{_N}S)"
_DURATION = f"P(({_N}Y({_N}M({_N}D)?)?|{_N}M({_N}D)?|{_N}D)({_DURATION_TIME})?|{_DURATION_TIME}|{_N}W)"

_LABEL = "[a-zA-Z0-9]+(-[a-zA-Z0-9]+)*"
# Standards cap the lengths, so a model that rambles is stopped before the validator would refuse it.
_HOST = rf"(?=.{{1,63}}$){_LABEL}(\.{_LABEL})*"
_ATOM = "[a-zA-Z0-9_%+'-]+"
_EMAIL = rf"(?=[^@]{{1,64}}@[^@]{{1,63}}$){_ATOM}(\.{_ATOM})*@({_LABEL}\.)+[a-zA-Z]{{2,24}}"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"
_IPV6 = "|".join(
    [f"({_GROUP}:){{7}}{_GROUP}", f"::({_GROUP}(:{_GROUP}){{0,6}})?", f"({_GROUP}:){{7}}:"]
    + [f"({_GROUP}:){{{n}}}(:|(:{_GROUP}){{1,{7 - n}}})" for n in range(1, 7)]
)
_POINTER = "(/([^/~]|~[01])*)*"


def _uri(letters: str, *, relative: bool) -> str:
    name = f"([{letters}0-9._~!$&'()*+,;=-]|%{_HEX}{{2}})"
    step = f"({name}|[:@])"
    path = f"(/{step}*)*"
    authority = f"//(({name}|:)+@)?{name}*(:[0-9]{{1,5}})?{path}"
    ending = rf"(\?({step}|[/?])*)?(#({step}|[/?])*)?"
    absolute = f"[a-zA-Z][a-zA-Z0-9+.-]*:({authority}|/?{step}+{path}){ending}"
    if relative:
        return f"{absolute}|({authority}|/({step}+{path})?|{name}+{path})?{ending}"
    return absolute


_WORLD = r"a-zA-Z\u00a1-\ud7ff"
_VARIABLE = r"[a-zA-Z0-9_]+(\*|:[1-9][0-9]{0,2})?"
_EXPRESSION = rf"\{{[+#./;?&]?{_VARIABLE}(,{_VARIABLE})*\}}"

STRING_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": _DURATION,
    "email": _EMAIL,
    "idn-email": _EMAIL,
    "hostname": _HOST,
    "idn-hostname": _HOST,
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": _IPV6,
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": _uri("a-zA-Z", relative=False),
    "url": _uri("a-zA-Z", relative=False),
    "uri-reference": _uri("a-zA-Z", relative=True),
    "iri": _uri(_WORLD, relative=False),
    "iri-reference": _uri(_WORLD, relative=True),
    "uri-template": f"([a-zA-Z0-9!#$&()*+,./:;=?@_~-]|%{_HEX}{{2}}|{_EXPRESSION})*",
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(0|[1-9][0-9]{{0,8}})(#|{_POINTER})",
    "byte": "([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?",
}

INTEGER_FORMATS = {
    **{f"int{bits}": (-(1 << bits - 1), (1 << bits - 1) - 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (0, (1 << bits) - 1) for bits in (8, 16, 32, 64)},
}

# Checked after generation, or true of every value that can be written.
OTHER_FORMATS = frozenset({"regex", "float", "double", "password"})
