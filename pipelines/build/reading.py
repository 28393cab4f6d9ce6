"""The first half of a build, which `thdpack plan` shares: from a request to a corpus."""

from dataclasses import asdict, replace

from thdpack.packing.errors import ThdpackError
from thdpack.packing.storage import Location
from thdpack.pipelines.build.corpus import Corpus
from thdpack.pipelines.build.inputs import InputFinder, RowInput
from thdpack.pipelines.build.job import Job
from thdpack.pipelines.build.repacking import read_packed
from thdpack.pipelines.build.request import Request
from thdpack.pipelines.build.row_reading import RowReader
from thdpack.pipelines.build.vocabulary import choose_vocabulary
from thdpack.pipelines.documents import load_tokenizer
from thdpack.pipelines.stages.task import key_of
from thdpack.pipelines.stages.tokenizing import tokenizer_facts


class Reader:
    """Making one finds and recognizes the inputs. `key` then stands for them and the settings."""

    def __init__(self, job: Job, request: Request, out: Location | None = None) -> None:
        self._job, self._request, settings = job, request, request.settings
        self._tokenizer = load_tokenizer(settings.tokenizer) if settings.tokenizer else None
        self._finder = InputFinder(job, self._tokenizer, out)
        self._inputs = self._finder.find(request.ingredients, from_recipe=request.from_recipe)
        self._vocabulary = choose_vocabulary(self._tokenizer, self._inputs, settings.pad_id)
        self.key = key_of(
            [source.facts() for source in self._inputs],
            [(ingredient.weight, ingredient.repeat) for ingredient in request.ingredients],
            asdict(replace(settings, tokenizer=None)),
            tokenizer_facts(self._tokenizer),
        )

    def read(self, pack_size: int) -> Corpus:
        """`pack_size` matters only to sources for which a longer document is an error."""
        job, settings = self._job, self._request.settings
        rows = [source for source in self._inputs if isinstance(source, RowInput)]
        for source in rows:
            job.progress.say(f"{source.name}: {source.row_format.description}")
        try:
            tokenized = iter(RowReader(job, settings, self._tokenizer, pack_size).read(rows))
        except ThdpackError:
            self._finder.check_unchanged()  # if so, that is the cause
            raise
        self._finder.check_unchanged()
        shares = [
            next(tokenized) if isinstance(source, RowInput) else read_packed(job, source, settings)
            for source in self._inputs
        ]
        return Corpus.of(shares, self._vocabulary)
