const [words, right, wrong, count] = ["words", "right", "wrong", "count"].map((id) => document.getElementById(id));
const examples = [...document.querySelectorAll("#examples details")];

function filter() {
  let shown = 0;
  for (const example of examples) {
    const hits = JSON.parse(example.dataset.hits);
    const texts = [...example.querySelectorAll(".text")].map((cell) => cell.textContent.toLowerCase());
    example.hidden = !(
      texts.some((text) => text.includes(words.value.toLowerCase())) &&
      (!right.value || hits.includes(right.value)) &&
      !hits.includes(wrong.value)
    );
    shown += !example.hidden;
  }
  count.textContent = shown;
}

for (const input of [words, right, wrong]) input.addEventListener("input", filter);
