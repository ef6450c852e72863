// Turns a lesson's page into groups: runs of blocks that belong on one slide, such as a caption, its code and the output.

const isProse = (block) => block?.matches("p");
const isHeading = (block) => block.matches("h1, h2, h3, h4, h5, h6");
const isFromCell = (block) => block?.matches(".cell_input, .output");
const isPrediction = (block) => isProse(block) && block.textContent.startsWith("Predict");
const asks = (block) => isProse(block) && block.textContent.includes("?");
const finishesFormula = (block, before) => before?.matches(".math-wrapper") && isProse(block) && /^[a-z]/.test(block.textContent);

/** The page as a flat list. A cell becomes its code and its outputs, and a chart does without the code that draws it. */
function blocksOf(parent) {
  return [...parent.children].flatMap((block) => {
    if (block.matches("section")) return blocksOf(block);
    if (block.matches("span:empty, summary, script, style, hr")) return [];
    if (block.matches("p:has(img)") && !block.textContent.trim()) return [...block.querySelectorAll("img")];
    if (!block.matches(".cell")) return [block];
    const givesWayToRecording = (output) => output.textContent.startsWith("Skipped") && output.matches(":has(+ blockquote)");
    const outputs = [...block.querySelectorAll(".cell_output > :not(script)")].filter((output) => !givesWayToRecording(output));
    for (const output of outputs) output.classList.add("output");
    const hasChart = outputs.some((output) => output.matches("img"));
    return hasChart ? outputs : [...block.querySelectorAll(".cell_input"), ...outputs];
  });
}

/** Prose is shown if it asks, begins or ends in bold, or belongs with its neighbour. The rest is for the speaker. */
function isShown(block, before, after) {
  const leadsOn = after && !isHeading(after) && (!isProse(after) || (isPrediction(after) && !isFromCell(before)));
  const isBold = [block.firstChild, block.lastChild].some((end) => end?.nodeName === "STRONG");
  return leadsOn || isBold || asks(block) || finishesFormula(block, before);
}

function belongsWith(block, last) {
  if (isPrediction(block)) return isProse(last) && !isPrediction(last);
  if (block.matches(".output") && isFromCell(last)) return block.closest(".cell") === last.closest(".cell");
  return isProse(block) ? finishesFormula(block, last) : isProse(last);
}

/** Each group has a heading, its blocks, its notes, and a kind: "content", "prediction" or "answer". */
function groupsOf(page) {
  const groups = [];
  let heading = Object.assign(document.createElement("h2"), { textContent: document.title });
  let group, question;
  const begin = (kind, blocks) => groups.push((group = { heading, kind, blocks, notes: [] }));
  page.querySelectorAll(".headerlink").forEach((link) => link.remove());
  blocksOf(page).forEach((block, index, blocks) => {
    const [before, after] = [blocks[index - 1], blocks[index + 1]];
    const isOpening = heading.matches("h1");
    if (isHeading(block)) {
      heading = block;
      group = question = undefined;
    } else if (block.matches("details")) {
      begin("answer", blocksOf(block));
      Object.assign(group, { question, title: block.querySelector("summary")?.textContent ?? "Answer" });
      question = undefined;
    } else if (group && isProse(block) && !isOpening && !isShown(block, before, after)) {
      group.notes.push(block); // a section's first paragraph is never a note
    } else if (!(isOpening && isFromCell(block) && page.querySelector("h2"))) { // the opening cells only import
      const wouldSpoil = group?.kind === "prediction" && isFromCell(block);
      if (!before || group?.blocks.at(-1) !== before || wouldSpoil || !belongsWith(block, before)) begin("content", []);
      group.blocks.push(block);
      if (isPrediction(block)) group.kind = "prediction";
      if (group.kind === "prediction") {
        block.classList.add("question");
        question = group.blocks.filter((each) => each.matches(".question"));
      } else if (asks(block)) question ??= [block];
    }
  });
  return groups;
}
