// A model's Markdown as DOM nodes. HTML stays text, and images become links.

import { copyButton, element } from "./dom.js";

const ALLOWED = {
  ALLOWED_TAGS: "p br hr h1 h2 h3 h4 h5 h6 blockquote ul ol li pre code span em strong s a table thead tbody tr th td".split(" "),
  ALLOWED_ATTR: ["href", "start", "class", "align"],
  ALLOWED_URI_REGEXP: /^(https?:\/\/|mailto:)/i,
  ADD_URI_SAFE_ATTR: ["start", "align"],
  RETURN_DOM_FRAGMENT: true,
};

// CommonMark would eat these marks, which models mean as written.
const LITERAL = new RegExp(
  [
    /(?<=[a-z\d)])\*(?=[a-z\d(])/, // 2*3*4
    /(?<=[a-z\d)])\*\*(?=\d)/, // x**2
    /__[a-z]+__/, // __init__
    /\\[()[\]]/, // LaTeX's brackets
  ].map((pattern) => pattern.source).join("|"),
  "iy",
);

function keepLiteral(state, silent) {
  LITERAL.lastIndex = state.pos;
  const [text] = LITERAL.exec(state.src) ?? [];
  if (!text) return false;
  if (!silent) state.pending += text;
  state.pos += text.length;
  return true;
}

// The page's content security policy forbids `style` attributes.
function alignCells(state) {
  for (const token of state.tokens) {
    const style = token.attrGet("style");
    if (style) token.attrs = [["align", style.replace("text-align:", "")]];
  }
}

function highlight(code, language) {
  return hljs.getLanguage(language) ? hljs.highlight(code, { language }).value : "";
}

// Without "reference", a line such as "[1]: source" stays visible.
const parser = markdownit({ html: false, breaks: true, highlight }).disable(["image", "reference"]);
parser.inline.ruler.before("escape", "literal", keepLiteral);
parser.core.ruler.push("align", alignCells);

function wrap(node, className, ...beside) {
  const frame = element("div", { className }, ...beside);
  node.replaceWith(frame);
  frame.append(node);
}

function render(text) {
  const nodes = DOMPurify.sanitize(parser.render(text), ALLOWED);
  for (const link of nodes.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noreferrer" });
  for (const table of nodes.querySelectorAll("table")) wrap(table, "scrolls");
  for (const code of nodes.querySelectorAll("pre")) {
    wrap(code, "code", copyButton("Copy code", () => code.textContent.replace(/\n$/, "")));
  }
  return [...nodes.children];
}

// Blocks that have not changed stay, so that a selection survives while the reply grows.
export function showMarkdown(container, text) {
  const blocks = render(text);
  const shown = [...container.children];
  blocks.forEach((block, index) => {
    if (!shown[index]) container.append(block);
    else if (!shown[index].isEqualNode(block)) shown[index].replaceWith(block);
  });
  for (const stale of shown.slice(blocks.length)) stale.remove();
}
