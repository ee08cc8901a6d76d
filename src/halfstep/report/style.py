"""The style sheet. It touches nothing outside our own element, and takes the host's text colour."""

_RULES = {
    "": "font:14px/1.5 system-ui,sans-serif;max-width:960px;padding:0 12px",
    "h1": "font-size:24px;margin:0 0 .5em",
    "h2": "font-size:17px;margin:1.8em 0 .5em",
    "p": "margin:.6em 0;overflow-wrap:anywhere",
    "p.note": "opacity:.7;font-size:13px",
    "p.good": "border-left:4px solid #009e73;background:#009e7318;padding:.5em .8em",
    "p.bad": "border-left:4px solid #d9480f;background:#d9480f18;padding:.5em .8em",
    "pre": "background:#8882;padding:.8em;border-radius:4px;overflow:auto;max-height:30em",
    ".table": "overflow:auto;max-height:40em;margin:.8em 0",
    "table": "border-collapse:collapse;font-size:13px;font-variant-numeric:tabular-nums",
    "th": "position:sticky;top:0;background:Canvas;color:CanvasText;text-align:right;"
    "padding:3px 9px;box-shadow:inset 0 -1px #888;vertical-align:bottom",
    "td": "text-align:right;padding:3px 9px;border-bottom:1px solid #8883;white-space:nowrap",
    "th.word": "text-align:left",
    "td.word": "text-align:left;white-space:normal;overflow-wrap:anywhere;min-width:9em",
    "tr.bad": "background:#d9480f28",
    "svg": "display:block;width:100%;height:auto;margin:.8em 0;font-size:12px",
    "svg text": "fill:currentColor",
    "svg .over": "fill:CanvasText;stroke:Canvas;stroke-width:3px;paint-order:stroke",
}

STYLE = "".join(f".halfstep {selector}{{{rule}}}" for selector, rule in _RULES.items())
