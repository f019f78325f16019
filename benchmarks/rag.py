"""Embeddings and scores beside sentence-transformers', and LangChain's RAG with only the address changed.

It needs sentence-transformers, langchain-openai, langchain-ollama and langchain-text-splitters. The passages and the
questions are those of Spec-Bench's task `rag`.
"""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import numpy as np
import pytest
import results
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnablePassthrough
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_ollama import ChatOllama, OllamaEmbeddings
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from langchain_text_splitters import RecursiveCharacterTextSplitter
from sentence_transformers import CrossEncoder, SentenceTransformer
from support.llama_source import converted
from support.openai_tokens import seeded_tiktoken
from support.servers import serving

from forerun.prompts import read_prompts

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
RANKED, RETRIEVED, ANSWERED = 10, 2, 4


def compared(server, questions, passages):
    """Each question ranks the passages that are nearest to it."""
    embedder, reranker, texts = SentenceTransformer(EMBEDDER), CrossEncoder(RERANKER), questions + passages
    expected = embedder.encode(texts, normalize_embeddings=True)
    found = np.array([one.embedding for one in server.client.embeddings.create(model="any", input=texts).data])
    nearest = np.argsort(-expected[: len(questions)] @ expected[len(questions) :].T)
    same, errors = 0, []
    for question, numbers in zip(questions, nearest[:, :RANKED], strict=True):
        documents = [passages[number] for number in numbers]
        scores = reranker.predict([(question, document) for document in documents])
        ranked = server.exchange("/v1/rerank", {"query": question, "documents": documents})[2]["results"]
        same += [one["index"] for one in ranked] == np.argsort(-scores).tolist()
        errors += [abs(one["relevance_score"] - scores[one["index"]]) for one in ranked]
    yield f"The least cosine, of {len(texts)} texts", f"{(found * expected).sum(1).min():.6f}"
    yield f"Questions whose {RANKED} passages are ranked in the same order", f"{same} of {len(questions)}"
    yield "The largest difference of a score", f"{max(errors):.3f}"
    return [[passages[number] for number in numbers[:RETRIEVED]] for numbers in nearest]


def answered(embeddings, chat, questions, passages, expected):
    retriever = InMemoryVectorStore.from_texts(passages, embeddings).as_retriever(search_kwargs={"k": RETRIEVED})
    prompt = ChatPromptTemplate.from_template("{context}\n\nAnswer in one sentence: {question}")
    context = retriever | (lambda documents: "\n\n".join(document.page_content for document in documents))
    chain = {"context": context, "question": RunnablePassthrough()} | prompt | chat | StrOutputParser()
    retrieved = [[document.page_content for document in retriever.invoke(question)] for question in questions]
    same = sum(mine == theirs for mine, theirs in zip(retrieved, expected, strict=True))
    answers = sum(bool(chain.invoke(question)) for question in questions[:ANSWERED])
    return f"{same} of {len(questions)}; {answers} of {ANSWERED}"


def measured(server, questions, passages):
    expected = yield from compared(server, questions, passages)
    clients = {
        "OpenAI": (OpenAIEmbeddings(), ChatOpenAI()),
        "Ollama": (OllamaEmbeddings(model="nomic-embed-text"), ChatOllama(model="llama3.2")),
    }
    for name, (embeddings, chat) in clients.items():
        label = f"LangChain's {name} classes: the same passages retrieved; answers"
        yield label, answered(embeddings, chat, questions, passages, expected)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    results.add_option(parser)
    options = parser.parse_args()
    asked = [one.text.rpartition("\n") for one in read_prompts(Path(options.prompts)) if one.task == "rag"]
    splitter = RecursiveCharacterTextSplitter(chunk_size=600, chunk_overlap=0)
    passages = list(dict.fromkeys(part for text, _, _ in asked for part in splitter.split_text(text)))
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        seeded_tiktoken(Path(folder, "tiktoken"), patch)
        with serving(Path(folder), options.model, converted(EMBEDDER), converted(RERANKER)) as server:
            patch.setenv("OLLAMA_HOST", address := f"http://127.0.0.1:{server.port}")
            patch.setenv("OPENAI_BASE_URL", f"{address}/v1")
            patch.setenv("OPENAI_API_KEY", "unused")
            figures = list(measured(server, [question for _, _, question in asked], passages))
    results.report(options.save, [{"": name, "Measured": figure} for name, figure in figures])


if __name__ == "__main__":
    main()
