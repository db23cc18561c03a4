"""The text that an HTML page shows, in reading order, so that any passage of it can be quoted."""

import re

from inscriptis.css_profiles import CSS_PROFILES
from inscriptis.html_engine import Inscriptis
from inscriptis.model.config import ParserConfig
from inscriptis.model.tag import CustomHtmlTagHandlerMapping
from lxml import etree, html
from lxml.html.builder import SPAN

_PROFILE = CSS_PROFILES["strict"]
# inscriptis would run these into their neighbours.
_LINES = ["tr", "caption", "section", "dl", "dt", "dd", "hr", "details", "summary", "center", "form"]
_LINES += ["fieldset", "legend", "option", "menu", "search"]
_LINES += ["head"]  # with no <body>, lxml leaves a <main> or a <section> in it
# It would also draw a table as a grid, which mixes the lines of a row's cells and pads each to the longest.
_AS_TEXT = dict.fromkeys(["table", "tr", "td", "th"], lambda *_: None)
_CONFIG = ParserConfig(
    css=_PROFILE | dict.fromkeys(_LINES, _PROFILE["div"]) | {"table": _PROFILE["p"]},
    custom_html_tag_handler_mapping=CustomHtmlTagHandlerMapping(_AS_TEXT, _AS_TEXT),
)
# inscriptis takes any other value, such as flex, for inline.
_OTHER_DISPLAY = re.compile(r"display\s*:(?!\s*(none|block|inline)\s*(;|$))[^;]*")
_RAISED_NUMBER = re.compile(r"[-+\u2212]?\d")
_EARLY_END = re.compile(r"</(body|html)\s*>", re.I)  # a browser shows what follows, and lxml drops it


def shown_text(page: str) -> str:
    """Raises ValueError where a part of the page would be lost."""
    parser = html.HTMLParser(encoding="utf-8", huge_tree=True)
    if (root := etree.fromstring(_EARLY_END.sub("", page).encode() or b" ", parser)) is None:
        return ""
    if lost := parser.error_log.filter_from_fatals():
        raise ValueError(lost[0].message.partition(",")[0])
    for each in root.xpath("//*[@style]"):
        style = each.get("style").lower().replace("!important", "")
        each.set("style", _OTHER_DISPLAY.sub("", " ".join(style.split())))
    for each in root.xpath("//template | /*//*[@hidden and @hidden != 'until-found']"):
        each.set("style", "display: none")
    etree.strip_tags(root, "font")  # old pages leave hundreds of them open
    for cell in root.iter("td", "th"):
        if len(cell) == 1 and cell[0].tag in ("p", "div") and not cell.xpath("text()[normalize-space()]"):
            cell[0].tag = "span"
        if next(cell.itersiblings("td", "th", preceding=True), None) is not None:
            cell.addprevious(SPAN(" | "))
    for raised in root.iter("sup"):
        if _RAISED_NUMBER.match(raised.text_content()):  # or it would lengthen the number before it
            raised.addprevious(SPAN("^"))
    for struck in root.xpath("(//del | //s | //strike)[normalize-space()]"):
        struck.addprevious(SPAN("~~"))
        struck.append(SPAN("~~"))
    for listed in root.iter("ol"):
        if listed.get("type", "1") != "1" or "reversed" in listed.attrib:  # no numbers rather than wrong ones
            listed.tag = "ul"
        elif listed.get("start", "").isdecimal() and (first := listed.find("li")) is not None:
            first.set("value", first.get("value", listed.get("start")))
    return "\n".join(line.rstrip() for line in Inscriptis(root, _CONFIG).get_text().split("\n")).strip()
