// The side panel's tabs, and the arrow keys of any row of controls that is one stop for Tab.

import { byId } from "./dom.js";

const tabs = [...document.querySelectorAll("[role=tab]")];

/** Where a key leads from `current` among `items`, if it is one that moves. */
export function stepped(event, items, current) {
  const at = items.indexOf(current);
  const to = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: items.length - 1 }[event.key];
  if (to !== undefined) event.preventDefault();
  return items[to];
}

export function openTab(panel) {
  for (const tab of tabs) {
    const controls = tab.getAttribute("aria-controls");
    tab.setAttribute("aria-selected", controls === panel);
    tab.tabIndex = controls === panel ? 0 : -1;
    byId(controls).hidden = controls !== panel;
  }
  byId(panel).dispatchEvent(new Event("open"));
}

/** On a narrow screen the panel is below the conversation, and out of sight. */
export function revealTab(panel) {
  openTab(panel);
  byId(panel).parentElement.scrollIntoView({ block: "nearest" });
}

for (const tab of tabs) {
  tab.addEventListener("click", () => openTab(tab.getAttribute("aria-controls")));
  tab.addEventListener("keydown", (event) => {
    const next = stepped(event, tabs, tab);
    next?.focus();
    next?.click();
  });
}
