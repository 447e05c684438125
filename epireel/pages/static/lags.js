// Copies a lag's command, and carries the list's filter and order to the lags and back.
"use strict";

on("click", "[data-copies]", async (_, button) => {
  const code = button.previousElementSibling;
  getSelection().selectAllChildren(code);
  try {
    await navigator.clipboard.writeText(code.textContent);
    button.textContent = "Copied";
  } catch {
    button.textContent = "Press Ctrl-C"; // a page on plain HTTP has no clipboard
  }
});
on("click", "a[data-keeps-list]", (_, link) => (link.hash = address.carried()));
