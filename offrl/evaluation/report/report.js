const MOST_SHOWN = 300;
const [words, right, wrong, count, list] = ["words", "right", "wrong", "count", "examples"].map((id) => document.getElementById(id));
const examples = JSON.parse(document.getElementById("turns").textContent);

// Chat text only ever goes into textContent.
function add(parent, tag, textContent = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), {textContent, className}));
}

function show({context, gold, replies}) {
  const details = add(list, "details");
  add(details, "summary", gold.length > 90 ? `${gold.slice(0, 87)}...` : gold);
  const table = add(details, "table");
  const rows = [
    ...context.map(([role, text]) => ({label: role === "user" ? "customer" : "agent", text, kind: "note"})),
    {label: "gold", text: gold},
    ...replies,
  ];
  for (const {label, text, note, hit, kind} of rows) {
    const row = add(table, "tr", "", kind);
    add(row, "td", label);
    add(row, "td", text, "text");
    add(row, "td", note, hit ? "hit" : "");
  }
}

function matches({context, gold, replies}) {
  const hits = replies.filter(({hit}) => hit).map(({label}) => label);
  const texts = [...context.map(([, text]) => text), gold, ...replies.map(({text}) => text)];
  const wanted = words.value.trim().toLowerCase();
  return (
    texts.some((text) => text.toLowerCase().includes(wanted)) &&
    (!right.value || hits.includes(right.value)) &&
    !hits.includes(wrong.value)
  );
}

function filter() {
  const found = examples.filter(matches);
  list.replaceChildren();
  found.slice(0, MOST_SHOWN).forEach(show);
  if (list.firstChild) list.firstChild.open = true;
  count.textContent = found.length.toLocaleString("en");
  document.getElementById("more").hidden = found.length <= MOST_SHOWN;
}

for (const input of [words, right, wrong]) input.addEventListener("input", filter);
// After Back, the browser fills the filters in again, some time after this event and without one of its own.
addEventListener("pageshow", () => setTimeout(filter));
filter();
