// Shows each slide in turn, and lists whatever a room could not see or read.
() => Reveal.getSlides().flatMap((slide, index) => {
  Reveal.slide(index);
  const floor = document.querySelector(".slide-number").getBoundingClientRect().top;
  const faults = new Set();
  for (const part of slide.querySelectorAll("h1, h2, .body *:not(math *, style)")) {
    const box = part.getBoundingClientRect();
    if (box.left < 0 || box.top < 0 || box.right > innerWidth || box.bottom > floor) faults.add("is cut off");
    const hasText = part.matches("math") || [...part.childNodes].some((node) => node.nodeValue?.trim());
    if (hasText && parseFloat(getComputedStyle(part).fontSize) * part.currentCSSZoom < 14) faults.add("has small text");
    if (part.matches("img")) {
      const scales = [box.width / part.naturalWidth, box.height / part.naturalHeight];
      const scale = getComputedStyle(part).objectFit === "cover" ? Math.max(...scales) : Math.min(...scales);
      const labelPixels = part.src.endsWith(".svg") ? 12 : (10 * 110) / 72; // a chart's are 10 points at 110 dpi
      if (!(part.naturalWidth && scale * labelPixels >= 13.5)) faults.add("has small labels");
    }
  }
  if (!slide.querySelector(".body > *")) faults.add("is empty");
  return [...faults].map((fault) => `slide ${index + 1} ${fault}`);
})
