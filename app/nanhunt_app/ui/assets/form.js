window.nanhunt = {
  // Panels are drawn anew at each update, so their listeners sit on the element around them.
  bindPanel(element, trigger) {
    element.addEventListener("click", ({ target }) => {
      const button = target.closest("button");
      const { choice, copy, confirm: question } = button?.dataset ?? {};
      if (copy !== undefined) this.copy(button, copy ? location.origin + copy : button.previousElementSibling.textContent);
      if (choice && (!question || confirm(question))) trigger("click", { choice });
    });
    element.addEventListener("load", ({ target }) => target.matches("iframe") && this.fitToContent(target), true);
  },

  // navigator.clipboard does not exist over plain HTTP.
  copy(button, text) {
    const fill = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", fill, { once: true });
    if (!document.execCommand("copy")) return;
    button.dataset.label ??= button.textContent;
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = button.dataset.label), 2000);
  },

  fitToContent(frame) {
    const { body } = frame.contentDocument;
    new frame.contentWindow.ResizeObserver(() => (frame.style.height = `${body.offsetHeight + 1}px`)).observe(body);
  },

  // Refused here, before any of it is sent, and beside the upload rather than in one of Gradio's toasts.
  refuseOversize(notice, limit) {
    const check = (event) => {
      if (!event.target.files) return;
      const isOver = [...event.target.files].reduce((sum, file) => sum + file.size, 0) > limit;
      if (notice.toggleAttribute("data-shown", isOver)) event.stopPropagation();
    };
    addEventListener("change", check, true);
  },

  showInAddressBar(jobId) {
    const url = new URL(location);
    if (jobId) url.searchParams.set("job", jobId);
    else url.searchParams.delete("job");
    if (url.href === location.href) return;
    history.pushState(null, "", url);
    scrollTo(0, 0);
  },
};

addEventListener("popstate", () => location.reload());

// Gradio takes a drop only while its list is empty, but people drop the model first and the batch after it.
function takeDrop(event) {
  const input = document.querySelector("#files input[type=file]");
  if (!input || !event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  event.stopPropagation();
  if (event.type !== "drop") return;
  input.files = event.dataTransfer.files;
  input.dispatchEvent(new Event("change", { bubbles: true }));
}
for (const type of ["dragover", "drop"]) addEventListener(type, takeDrop, true);
