// Lays the groups of outline.js out on slides, measuring each block as it goes, and then starts reveal.js.

const deck = document.querySelector(".slides");
const PIECES = "tbody > tr, .line, :is(ul, ol):not(li *) > li"; // a block may be cut between any two of these
const REMINDERS = 3; // the most earlier results that a prediction repeats
let body; // of the slide that is being filled

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function newSlide({ heading, kind, title }) {
  const header = element(heading.matches("h1") ? "h1" : "h2", "", ...heading.cloneNode(true).childNodes);
  if (title) header.append(element("span", "label", title));
  body = element("div", "body");
  deck.append(element("section", kind, header, body, element("aside", "notes")));
}

const overflows = () => body.scrollHeight > body.clientHeight;

/** Add copies of all the blocks, or of none if they do not fit. */
function tryToAdd(blocks, before = null, ...classes) {
  const copies = blocks.map((block) => block.cloneNode(true));
  for (const copy of copies) {
    copy.classList.add(...classes);
    body.insertBefore(copy, before);
    narrow(copy);
  }
  const fits = !overflows();
  if (!fits) copies.forEach((copy) => copy.remove());
  return fits;
}

/** A table or a formula cannot wrap like prose, so one that is too wide is scaled down. */
function narrow(block) {
  if (block.scrollWidth > block.clientWidth) block.style.zoom = (0.98 * block.clientWidth) / block.scrollWidth;
}

/** A picture's labels stay readable, so one that is too tall for a slide becomes several overlapping views of it. */
function viewsOf(picture) {
  const { naturalWidth: width, naturalHeight: height } = picture;
  if (!height) return [picture];
  const [least, usual, most] = picture.src.endsWith(".svg") ? [1.2, 1.45, 1.7] : [0.9, 1.05, 1.3];
  const room = body.clientHeight;
  const at = (scale) => height * Math.min(scale, body.clientWidth / width);
  picture.style.cssText = `height: ${at(most)}px; min-height: ${Math.min(at(usual), room)}px`;
  if (at(least) <= room) return [picture];
  const count = Math.ceil(at(usual) / (0.9 * room));
  return Array.from({ length: count }, (_, index) => {
    const view = picture.cloneNode();
    view.style.cssText = `width: ${(at(usual) * width) / height}px; height: ${room}px; min-height: ${room}px; object-fit: cover`;
    view.style.objectPosition = `0 ${(100 * index) / (count - 1)}%`;
    return view;
  });
}

/** A copy of a listing, a list or a table with only some of its pieces. A table keeps its header. */
function excerpt(block, start, end) {
  const copy = block.cloneNode(true);
  copy.querySelectorAll(PIECES).forEach((piece, index) => (index < start || index >= end) && piece.remove());
  if (copy.matches("ol")) copy.start += start;
  return copy;
}

/** Carry on with a new slide. Output from a recorded run says so on every slide that shows any of it. */
function moveOn(block, group) {
  const label = group.blocks.find((each) => each.matches("blockquote.output"));
  const isRecorded = label && block.matches(".output:not(blockquote)") && body.querySelector("blockquote.output");
  if (isRecorded && body.lastChild.matches("blockquote")) body.lastChild.remove();
  newSlide(group);
  if (isRecorded) tryToAdd([label]);
  flow(block, group);
}

/** Add a block, on a new slide if need be. It is cut only if it is too tall for a slide, or for one with its caption. */
function flow(block, group) {
  if (tryToAdd([block])) return;
  if (body.querySelector(":scope > :not(p, blockquote)")) return moveOn(block, group);
  const total = block.querySelectorAll(PIECES).length;
  let kept = total - 1;
  while (kept > 0 && !tryToAdd([excerpt(block, 0, kept)])) kept--;
  if (kept > 0) {
    body.lastChild.remove();
    kept = Math.ceil(total / Math.ceil(total / kept)); // equal shares leave no line alone on the last slide
    tryToAdd([excerpt(block, 0, kept)]);
    moveOn(excerpt(block, kept, total), group);
  } else if (body.querySelector(":scope > p")) {
    moveOn(block, group);
  } else {
    const whole = body.appendChild(block.cloneNode(true)); // it cannot be cut, so it is scaled down
    for (let zoom = 1; overflows() && zoom > 0.1; zoom -= 0.05) whole.style.zoom = zoom;
  }
}

/** A prediction repeats the nearest results of its section, and has a button that shows all the earlier ones. */
function remind(group, earlier) {
  const isResult = (block) => block.matches(".output, .table-wrapper, .math-wrapper") && !/^(○|Skipped)/.test(block.textContent);
  const resultsOf = (groups) => groups.flatMap(({ kind, blocks }) => (kind === "content" ? blocks.filter(isResult) : []));
  const near = resultsOf(earlier.filter(({ heading }) => heading === group.heading));
  // A question about "your" figures, in a section that has measured nothing yet, means the last ones that were printed.
  const measured = earlier.findLast(({ blocks }) => blocks.some((block) => block.matches(".output")));
  const asksForYours = /\byour\b/i.test(group.blocks.at(-1).textContent) && measured?.heading !== group.heading;
  if (asksForYours && measured && !measured.blocks.some((block) => block.matches("img"))) near.unshift(...resultsOf([measured]));
  near.slice(-REMINDERS).reverse().forEach((block) => tryToAdd([block], body.firstChild, "reminder"));
  if (!resultsOf(earlier).length) return;
  const button = body.parentNode.appendChild(element("button", "earlier", "Earlier results"));
  button.onclick = () => {
    const dialog = document.querySelector("dialog");
    dialog.replaceChildren(element("div", "body", ...resultsOf(earlier).map((block) => block.cloneNode(true))));
    dialog.showModal();
    dialog.scrollTop = dialog.scrollHeight;
  };
}

/** A group shares the last slide only if it fits there whole, and no caption would follow another example's code. */
function joinsLastSlide(group, previous) {
  if (group.kind !== "content" || previous?.kind !== "content" || previous.heading !== group.heading) return false;
  const isNewExample = body.querySelector(".cell_input, .output") && !isFromCell(group.blocks[0]) && !group.blocks.every(isProse);
  return !isNewExample && tryToAdd(group.blocks);
}

function makeCuttable(page) {
  for (const listing of page.querySelectorAll("pre")) {
    listing.innerHTML = listing.innerHTML.trimEnd().split("\n").map((line) => `<span class="line">${line}\n</span>`).join("");
  }
  for (const label of [...page.querySelectorAll("tbody [rowspan]")].reverse()) { // each row gets its own copy
    let row = label.parentNode;
    for (; label.rowSpan > 1; label.rowSpan--) (row = row.nextElementSibling)?.prepend(element("th", "", label.textContent));
  }
}

addEventListener("load", async () => {
  await document.fonts.load("1em 'Course Math'");
  const page = document.getElementById("lesson");
  makeCuttable(page);
  for (const link of page.querySelectorAll("a[href^='#']")) link.href = document.getElementById("to-lesson").href + link.hash;
  groupsOf(page).forEach((group, index, groups) => {
    newSlide(group); // pictures are sized against an empty slide
    group.blocks = group.blocks.flatMap((block) => (block.matches("img") ? viewsOf(block) : [block]));
    deck.lastChild.remove();
    body = deck.lastChild?.querySelector(".body");
    if (!joinsLastSlide(group, groups[index - 1])) {
      newSlide(group);
      const first = body;
      group.blocks.forEach((block) => flow(block, group));
      if (group.kind === "prediction") remind(group, groups.slice(0, index));
      if (group.question && body === first) tryToAdd(group.question, body.firstChild, "reminder");
    }
    body.nextSibling.append(...group.notes);
  });
  page.remove();
  await Reveal.initialize({
    width: 1280, height: 720, margin: 0, center: false, display: "flex", scrollActivationWidth: null,
    hash: true, slideNumber: "c/t", transition: "none", plugins: [RevealNotes],
    // Space on a button presses it, and the arrows scroll an open dialog. Neither turns the slide.
    keyboardCondition: ({ key, target }) => !document.querySelector("dialog[open]") && !(key === " " && target.matches(".earlier")),
  });
  Reveal.addKeyBinding({ keyCode: 78, key: "N", description: "Notes beside the slide" }, () => {
    Reveal.configure({ showNotes: !Reveal.getConfig().showNotes });
    Reveal.layout();
  });
});
