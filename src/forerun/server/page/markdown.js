// Markdown as elements. HTML stays text, and a link or a picture only shows its address.
import { button, copy, element, update } from "./dom.js";
import { tokensOf } from "./syntax.js";

const MAX_DEPTH = 60; // of elements; deeper emphasis is not shown as such

const withAddress = (label, address) => (!label || label === address ? address : `${label} (${address})`);

function leafOf(token) {
  switch (token.type) {
    case "fence":
    case "code_block": {
      const code = element("pre", "", element("code", "", token.content.replace(/\n$/, "")));
      return element("div", "code", button("Copy", "copy"), code);
    }
    case "maths":
      return element("pre", "maths", token.content);
    case "code_inline":
      return element("code", "", token.content);
    case "hr":
      return element("hr");
    case "image":
      return withAddress(token.content, token.attrGet("src"));
    case "softbreak":
    case "hardbreak":
      return "\n";
    default:
      return token.content;
  }
}

function containerOf(token) {
  const level = /^h(\d)$/.exec(token.tag)?.[1]; // the page has the first two
  const tag = level ? `h${Math.min(Number(level) + 2, 6)}` : token.tag === "a" ? "span" : token.tag;
  const made = element(tag, token.attrGet("style")?.replace("text-align:", ""));
  if (token.attrGet("start") !== null) made.start = Number(token.attrGet("start"));
  return made;
}

function fill(root, tokens) {
  const open = [{ node: root }];
  for (const token of tokens) {
    const { node, address } = open.at(-1);
    if (token.type === "inline") fill(node, token.children);
    else if (token.nesting === 0) node.append(leafOf(token));
    else if (token.nesting === 1) {
      const inner = open.length < MAX_DEPTH ? node.appendChild(containerOf(token)) : node;
      open.push({ node: inner, address: token.attrGet("href") });
    } else {
      if (address && node.textContent !== address) node.append(node.textContent ? ` (${address})` : address);
      open.pop();
    }
  }
  return root;
}

// Text that grows. Only its last two blocks are read again, since the last may yet turn out to belong to the other.
export class GrowingMarkdown {
  node = element("div", "text");
  #openText = "";
  #settled = 0; // blocks

  constructor() {
    this.node.addEventListener("click", ({ target }) => {
      if (target.matches(".copy")) copy(target.nextSibling.textContent, target);
    });
  }

  append(text) {
    const whole = this.#openText + text;
    const tokens = tokensOf(whole);
    const made = fill(element("div"), tokens);
    made.normalize();
    update(this.node, [...made.childNodes], this.#settled);
    const starts = tokens.filter((token) => !token.level && token.nesting >= 0).map((token) => token.map[0]);
    const lines = whole.split(/(?<=\n|\r(?!\n))/);
    this.#openText = lines.slice(starts.length > 2 ? starts.at(-2) : 0).join("");
    this.#settled += Math.max(starts.length - 2, 0);
  }
}
